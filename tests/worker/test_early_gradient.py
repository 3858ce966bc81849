"""On two ranks, a head that takes its gradient in the forward pass trains as one that recomputes it."""

from dataclasses import replace

import pytest

from tests.families.build import VOCABULARY
from tests.nn.peft_adapters import save_base
from tests.worker.faults import Faults
from tests.worker.many import train_all
from tests.worker.post import case, column, create_all, weights, write_post_training_project

pytestmark = pytest.mark.slow

# Some micro-batches have one chunk and some several, so the ranks take different ways.
EARLY = Faults(chunk_logits=8 * VOCABULARY, nan_loss_at=(2,))
SMALL = {"ranks": 2, "train__micro_batch_size": 1, "train__batch_size": 3}
CASES = {
    "fp16": case("sft", "fp16", zero=2, **SMALL),
    "tied": case("sft", "bf16", zero=3, model="tied", **SMALL),
    "frozen": case("sft", "fp16", zero=3, lora__rank=2, **SMALL),
    **{
        loss: case("grpo", "fp16", ranks=2, data__eval_fraction=0, grpo__kl_coef=0, grpo__loss=loss)
        for loss in ("dapo", "grpo")
    },
}


def test_every_number_is_the_same_and_a_loss_that_is_not_finite_skips_its_step(tmp_path):
    root = write_post_training_project(tmp_path)
    save_base(root / "tied", True)
    again = {f"{name}-again": changes for name, changes in CASES.items()}
    faults = dict.fromkeys(CASES, EARLY) | dict.fromkeys(again, replace(EARLY, recomputed_head=True))
    runs = train_all(create_all(root, CASES | again), root, faults=faults)
    for name in CASES:
        early, recomputed = runs[name], runs[f"{name}-again"]
        assert column(early, "skipped") == [False, True, False], name
        for metric in ("loss", "grad_norm"):
            assert column(early, metric)[::2] == column(recomputed, metric)[::2], name
        assert early.attempt.rows.read_text() == recomputed.attempt.rows.read_text()
        assert all(weight.equal(weights(recomputed)[key]) for key, weight in weights(early).items())
