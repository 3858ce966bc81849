"""Looking at a run never changes what it learns: checking, evaluating, sampling, measuring or saving it."""

import random

import pytest
import torch

from tests.worker.faults import Faults
from tests.worker.many import train_all
from tests.worker.post import OBJECTIVES, case, column, create_all, weights, write_post_training_project

WATCHED = {
    "train.eval_every": 1,
    "train.stats_every": 1,
    "train.save_every": 1,
    "samples.every": 1,
    "samples.max_new_tokens": 3,
}
ADAPTERS = {
    "none": {},
    "lora": {"lora.rank": 2},
    "qlora": {"lora.rank": 2, "lora.base_4bit": True},
}


def mixes(seed, count):
    """Each setting's values are dealt out in a random order, so that every one of them occurs."""
    rng = random.Random(seed)

    def deal(*values):
        return rng.sample((values * count)[:count], count)

    columns = {
        "train.packing": deal(True, True, False),
        "train.gradient_checkpointing": deal(False, True),
        "train.micro_batch_size": deal("auto", 1, 3),
        "train.dropout": deal(0.1, 0.0),
        "lora.dropout": deal(0.1, 0.0),
        "lora.dora": deal(True, False, False),
    }
    kinds = zip(deal(*OBJECTIVES), deal(*ADAPTERS), deal("fp32", "bf16", "fp32", "fp16"), strict=True)
    for number, ((objective, adapter, dtype), zero) in enumerate(zip(kinds, deal(3, 2, 1, 0), strict=True)):
        if (adapter, zero) == ("qlora", 3) or (dtype, zero) == ("fp16", 0):  # which are refused
            zero = 2
        chosen = {key: values[number] for key, values in columns.items()}
        if adapter == "none":
            del chosen["lora.dropout"], chosen["lora.dora"]
        yield case(objective, dtype, zero, train__steps=2) | ADAPTERS[adapter] | chosen


def assert_watching_changes_nothing(root, cases):
    root = write_post_training_project(root)
    both, faults = {}, {}
    for number, changes in enumerate(cases):
        both |= {f"alone-{number}": changes, f"watched-{number}": changes | WATCHED}
        faults |= {
            f"alone-{number}": Faults(no_self_check=True),
            f"watched-{number}": Faults(avx512_bf16=True),
        }
    runs = train_all(create_all(root, both), root, faults=faults)
    for number, changes in enumerate(cases):
        alone, watched = runs[f"alone-{number}"], runs[f"watched-{number}"]
        assert (alone.status, watched.status) == ("finished", "finished"), (changes, watched.outcome)
        assert watched.self_check.warnings == [], changes
        assert "eval_loss" in watched.metrics[0] and "eval_loss" not in alone.metrics[0]
        assert not watched.skipped and watched.last("grad_norm") > 0, changes
        for name in ("loss", "grad_norm"):
            assert column(watched, name) == column(alone, name), changes
        assert watched.last("eval_loss") == alone.last("eval_loss"), changes
        torch.testing.assert_close(weights(watched), weights(alone), rtol=0, atol=0)


def test_qlora_keeps_its_gradients_on_a_cpu_with_avx512_bf16(tmp_path):
    assert_watching_changes_nothing(tmp_path, [case("sft", train__steps=2) | ADAPTERS["qlora"]])


@pytest.mark.slow
def test_random_mixes_of_settings_learn_the_same_bit_for_bit(tmp_path):
    assert_watching_changes_nothing(tmp_path, list(mixes(seed=0, count=10)))
