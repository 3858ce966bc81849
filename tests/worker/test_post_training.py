"""Reward models, DPO, PPO, GRPO and LoRA on real DeepSpeed, against plain PyTorch and TRL."""

import json
import math

import pytest
import torch
from peft import AutoPeftModelForCausalLM, AutoPeftModelForSequenceClassification
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from tests.projects import project_at, save_gpt2
from tests.worker.faults import Faults
from tests.worker.many import train_all
from tests.worker.post import (
    OBJECTIVES,
    assert_follows,
    case,
    column,
    create_all,
    engines,
    resumed,
    save_classifier,
    weights,
    write_post_training_project,
)
from tests.worker.post_reference import answer_start, log_probs, train_plainly
from tests.worker.reference import mean_loss
from workbench.data.prepare import prepare
from workbench.dtypes import DTYPES
from workbench.models.locate import locate_model

LORA = {"lora__rank": 2, "train__lr": 1e-2}
EXTRAS = {
    "ppo__temperature": 1.0,  # colder, some prompts' gradients are mere rounding, which Adam enlarges
    "ppo__ema_decay": 0.5,
    "ppo__pretrain_data": "text.txt",
    "ppo__pretrain_coef": 0.3,
    "data__block_size": 24,
}
PLAIN = {objective: case(objective) for objective in OBJECTIVES if objective != "sft"} | {
    "dpo-smoothed": case("dpo", zero=0, dpo__label_smoothing=0.2, train__micro_batch_size=1),
    "dpo-padded": case("dpo", train__packing=False, train__gradient_checkpointing=True),
    "ppo-extras": case("ppo", **EXTRAS, ppo__whiten=False, ppo__reward_clip=0.3, train__micro_batch_size=3),
    "ppo-classifier": case("ppo", ppo__reward_model="classifier", ppo__reward_label=1, train__packing=False),
    "grpo-no-kl": case("grpo", zero=1, grpo__kl_coef=0, train__gradient_checkpointing=True),
}
ADAPTED = {f"{objective}-lora": case(objective, **LORA) for objective in OBJECTIVES}
HALF = {
    f"{objective}-{dtype}": case(objective, dtype) for objective in OBJECTIVES for dtype in ("bf16", "fp16")
}
HALF = {name: changes | {"ppo.epochs": 1, "grpo.epochs": 1} for name, changes in HALF.items()}
OTHERS = {
    "sft": case("sft", train__lr=1e-6),  # so that its answers still end at many lengths
    "ppo-critic-overflow": case("ppo", "fp16", train__steps=2, train__save_every=1),
    "sft-4bit": case("sft", **LORA, lora__base_4bit=True, train__gradient_checkpointing=True),
    "sft-lora-tied": case("sft", **LORA, model="tied", train__steps=1),
    "sft-lora-typo": case("sft", **LORA, lora__targets=["q_proj", "v_prj"]),
    "grpo-raises": case("grpo", grpo__rewards=["rewards.py:tiring"]),
    "grpo-flat": case("grpo", grpo__rewards=[{"pattern": "^", "weight": 0.35}], train__steps=1),
}
# Nine rows to train on, so that the third step meets pairs that the reference has already read.
RESUMED = ["reward", "dpo", "ppo-extras", "grpo", "ppo-lora", "ppo-fp16", "sft-4bit"]
FIRST = PLAIN | ADAPTED | HALF | OTHERS
STEP_TWO = {f"reward-after-{d}": case("reward", d, model=f"run:sft-{d}") for d in ("bf16", "fp16")}
CHAINED = {
    "rlhf": case("ppo", model="run:sft", ppo__reward_model="run:reward"),
    "sft-again": case("sft", **LORA, model="run:sft-lora"),
    "reward-after-lora": case("reward", **LORA, model="run:sft-lora"),
    "dpo-after-lora": case("dpo", **LORA, model="run:sft-lora"),
    "dpo-merged": case("dpo", model="run:sft-lora"),
    "ppo-after-lora": case("ppo", **LORA, model="run:sft-lora", ppo__reward_model="run:reward-lora"),
} | {
    f"rlhf-{d}": case("ppo", d, model=f"run:sft-{d}", ppo__reward_model=f"run:reward-{d}", ppo__epochs=1)
    for d in ("bf16", "fp16")
}
RESUMED_LATER = ["dpo-after-lora", "ppo-after-lora"]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = write_post_training_project(tmp_path_factory.mktemp("post"))
    save_classifier(root / "classifier")
    save_gpt2(root, "tied", n_embd=12, n_layer=1)
    return root


@pytest.fixture(scope="module")
def runs(root):
    def stopped(names, cases):
        return {f"stop-at-2-{name}": cases[name] for name in names}

    def stops(names):
        return {f"stop-at-2-{name}": Faults(stop_at=2) for name in names}

    faults = stops(RESUMED) | {"ppo-critic-overflow": Faults(critic_overflow_at=(2,))}
    found = train_all(create_all(root, FIRST | stopped(RESUMED, FIRST)), root, faults=faults)
    second = create_all(root, STEP_TWO | CHAINED | stopped(RESUMED_LATER, CHAINED))
    second += [resumed(root, f"stop-at-2-{name}") for name in RESUMED]
    found |= train_all(second, root, faults=stops(RESUMED_LATER))
    return found | train_all([resumed(root, f"stop-at-2-{name}") for name in RESUMED_LATER], root)


def held_out(root, changes):
    project = project_at(root, changes)
    (rows,) = prepare(project, locate_model(project)).eval.values()
    return list(rows)


@pytest.mark.parametrize("name", [*PLAIN, "rlhf"])
def test_every_metric_and_weight_equals_plain_pytorch(runs, root, name):
    plain = train_plainly(project_at(root, (PLAIN | CHAINED)[name]))
    assert_follows(runs[name], plain)
    if name == "ppo-extras":
        saved = load_file(runs[name].run.path / "model-ema/model.safetensors")
        for key, expected in plain.average.state_dict().items():
            assert (saved[key] - expected).norm() < 1e-3 * expected.norm(), key


@pytest.mark.parametrize("name", ["reward", "dpo", "grpo"])
def test_losses_and_gradients_equal_trls(runs, root, name):
    from tests.worker.post_trl import train_with_trl

    assert_follows(runs[name], train_with_trl(project_at(root, PLAIN[name])))


def test_the_cases_reach_the_clip_and_completions_of_many_lengths(runs):
    for name in ("ppo", "grpo"):
        assert max(column(runs[name], "clipped")) > 0
        assert any(0 < share < 1 for share in column(runs[name], "finished"))


@pytest.mark.parametrize("name", [name for name in FIRST | CHAINED if name.startswith("dpo")])
def test_dpo_starts_at_ln_2(runs, name):
    first, *_, last = runs[name].metrics
    assert (first["loss"], first["margin"]) == (pytest.approx(math.log(2), abs=1e-7), 0)
    assert abs(last["loss"] - math.log(2)) > 1e-3


@pytest.mark.parametrize(
    "name", [x for x in HALF | ADAPTED | CHAINED if x.startswith(("ppo", "grpo", "rlhf"))]
)
def test_the_first_kl_is_0_and_a_first_update_has_ratio_1(runs, name):
    assert runs[name].metrics[0]["kl"] == 0 != runs[name].metrics[-1]["kl"]
    if name.endswith("16"):
        assert column(runs[name], "ratio") == [1, 1, 1]


@pytest.mark.parametrize("dtype", DTYPES)
def test_one_dtype_governs_every_engine_of_the_three_steps(runs, dtype):
    names = (
        ["sft", "reward", "rlhf"]
        if dtype == "fp32"
        else [f"{x}-{dtype}" for x in ("sft", "reward-after", "rlhf")]
    )
    seen = [engine for name in names for engine in engines(runs[name])]
    assert sorted((x["trained"], x["stage"]) for x in seen) == [(False, 0)] * 2 + [(True, 2)] * 3
    for engine in seen:
        assert (engine["precision"], engine["dtypes"]) == (dtype, [f"torch.{DTYPES[dtype].torch_name}"])
    assert [(runs[name].status, runs[name].skipped) for name in names] == [("finished", 0)] * 3


@pytest.mark.parametrize("name", RESUMED + RESUMED_LATER)
def test_a_resumed_run_is_the_unbroken_one_bit_for_bit(runs, name):
    def curve(run):
        return [{k: v for k, v in x.items() if k not in ("time", "seconds", "phases")} for x in run.metrics]

    broken = runs[f"stop-at-2-{name}"]
    assert (broken.job.start_step, broken.status) == (2, "finished")
    assert curve(broken) == curve(runs[name])
    torch.testing.assert_close(weights(broken), weights(runs[name]), rtol=0, atol=0)


def test_an_overflow_in_the_critic_skips_the_actor_too(runs):
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint as read

    run = runs["ppo-critic-overflow"]
    assert column(run, "skipped") == [False, True]
    before, after = (dict(read(run.run.checkpoint_folder, f"step-{step}")) for step in (1, 2))
    assert {name.partition(".")[0] for name in before} == {"actor", "critic"}
    torch.testing.assert_close(before, after, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["reward", "reward-lora", "reward-after-lora"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_transformers_scores_a_saved_reward_model_as_training_did(runs, root, name, side):
    folder = runs[name].run.model
    kind = AutoModelForSequenceClassification if name == "reward" else AutoPeftModelForSequenceClassification
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side=side)
    options = {} if name == "reward" else {"num_labels": 1, "pad_token_id": tokenizer.pad_token_id}
    pairs = held_out(root, PLAIN["reward"])
    ids = [x.input_ids.tolist() for pair in pairs for x in (pair, pair.rejected)]
    scores = kind.from_pretrained(folder, **options)(
        **tokenizer.pad({"input_ids": ids}, return_tensors="pt")
    ).logits
    assert runs[name].last("eval_margin") == pytest.approx(
        (scores[0::2] - scores[1::2]).mean().item(), abs=1e-5
    )


@pytest.mark.parametrize("name", ["sft-lora", "sft-again"])
def test_peft_loads_the_adapter_that_was_evaluated(runs, root, name):
    model = AutoPeftModelForCausalLM.from_pretrained(runs[name].run.model)
    assert runs[name].last("eval_loss") == pytest.approx(
        mean_loss(model, held_out(root, case("sft"))), rel=1e-5
    )
    assert all("lora_" in key for key in weights(runs[name]))


def test_a_saved_adapter_is_trained_further(runs):
    assert runs["sft-again"].metrics[0]["loss"] < runs["sft-lora"].metrics[0]["loss"]
    before, after = weights(runs["sft-lora"]), weights(runs["sft-again"])
    assert before.keys() == after.keys()
    assert not any(before[key].equal(after[key]) for key in before)


@pytest.mark.parametrize("name", ["dpo-after-lora", "dpo-merged", "stop-at-2-dpo-after-lora"])
def test_the_reference_is_the_sft_model_and_not_its_base(runs, root, name):
    reference = AutoPeftModelForCausalLM.from_pretrained(runs["sft-lora"].run.model)
    model = (AutoPeftModelForCausalLM if "lora" in name else AutoModelForCausalLM).from_pretrained(
        runs[name].run.model
    )

    def reward(side):
        own, other = (log_probs(m, side.input_ids, answer_start(side)).sum() for m in (model, reference))
        return 0.1 * (own - other).item()

    margins = [reward(pair) - reward(pair.rejected) for pair in held_out(root, PLAIN["dpo"])]
    assert runs[name].last("eval_margin") == pytest.approx(sum(margins) / 3, abs=1e-5)


@pytest.mark.parametrize("name", [*ADAPTED, "dpo-after-lora", "sft-lora-tied"])
def test_under_lora_the_reference_is_no_second_model_and_checkpoints_hold_no_base(runs, name):
    assert len(engines(runs[name])) == 1
    (states,) = runs[name].run.checkpoint(runs[name].step).glob("*model_states.pt")
    kept = torch.load(states, weights_only=False)["module"]
    assert kept and all("lora_" in key or "modules_to_save" in key for key in kept)
    assert json.loads((states.parent / "adapter_config.json").read_text())["r"] == 2
    assert ("ppo" in name) == any(key.startswith("critic.") and ".score." in key for key in kept)


def test_a_4_bit_base_stays_near_the_unquantized_one_and_learns(runs):
    assert "torch.uint8" in engines(runs["sft-4bit"])[0]["dtypes"]
    assert column(runs["sft-4bit"], "loss") == pytest.approx(column(runs["sft-lora"], "loss"), rel=0.05)
    assert column(runs["sft-4bit"], "loss") != column(runs["sft-lora"], "loss")


def test_faults_of_the_users_own_are_named(runs):
    assert "'v_prj' matches no layer" in runs["sft-lora-typo"].outcome.error
    assert runs["sft-lora-typo"].outcome.fix == "Did you mean v_proj?"
    assert "rewards.py:tiring: raised ZeroDivisionError" in runs["grpo-raises"].outcome.error
    assert "prompts.jsonl:" in runs["grpo-raises"].outcome.error
    assert list(runs["grpo-raises"].run.checkpoints()) == [2]  # twelve answers a step


def test_equal_rewards_give_no_gradient_and_say_so(runs):
    (entry,) = runs["grpo-flat"].metrics
    assert (entry["no_signal"], entry["grad_norm"], entry["reward"]) == (1, 0, pytest.approx(0.35))


@pytest.mark.parametrize("name", ["sft", "dpo", "grpo-flat"])
def test_each_rows_own_loss_is_recorded(runs, root, name):
    rows = json.loads(runs[name].attempt.rows.read_text().splitlines()[0])
    project = project_at(root, FIRST[name])
    dataset = prepare(project, locate_model(project))
    examples = [dataset.train[index] for index in dataset.batch(1)]
    model = AutoModelForCausalLM.from_pretrained(root / "terse")
    expected = {"dpo": [math.log(2)] * 4, "grpo-flat": [0] * 4}.get(name) or [
        mean_loss(model, [x]) for x in examples
    ]
    assert (rows["line"], rows["loss"]) == ([x.line for x in examples], pytest.approx(expected, rel=1e-5))
