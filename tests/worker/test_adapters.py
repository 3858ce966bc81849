"""LoRA's options, saved adapters and added tokens on two ranks, against plain peft and transformers."""

import json
import math
import shutil
import warnings
from dataclasses import replace

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.cli import call
from tests.families.build import VOCABULARY, save_small
from tests.nn.peft_adapters import BOTH_ENDS, load_plainly, save_adapter, save_base
from tests.projects import project_at
from tests.worker.faults import Faults
from tests.worker.many import train_all
from tests.worker.post import case, column, create_all, resumed, weights, write_post_training_project
from workbench.data.dataset import reopen_dataset

pytestmark = pytest.mark.slow

LR, STEPS = 1e-2, 2
TOKENS = ["<a>", "<b>"]
NEW_IDS = [261, 262]
CHUNKED = Faults(chunk_logits=8 * VOCABULARY)
STOPS = replace(CHUNKED, stop_at=1)


def sft(model, zero=3, objective="sft", **more):
    common = {"train__steps": STEPS, "train__lr": LR, "train__batch_size": 5, "lora__rank": 2}
    common |= {"train__weight_decay": 0, "train__max_grad_norm": 0, "train__save_every": 1}
    return case(objective, zero=zero, ranks=2, model=model, **common | more)


WITH_TOKENS = {"data__add_tokens": TOKENS, "data__train": "tokens.jsonl"}
EVERYTHING = {
    "lora__targets": ["v_proj", "lm_head"],
    "lora__dora": True,
    "lora__rslora": True,
    "lora__modules_to_save": ["embed_tokens", "norm"],
}
NEW = {
    "everything-2": sft("untied", 2, **EVERYTHING),
    "everything-3": sft("tied", **EVERYTHING, train__gradient_checkpointing=True),
    "both-ends": sft("tied", lora__targets=BOTH_ENDS),
    "head-in-full": sft("tied", lora__targets=["v_proj"], lora__modules_to_save=["lm_head"]),
    "every-expert": sft("experts"),
    "tokens-tied": sft("tied", lora__targets=["v_proj"], **WITH_TOKENS),
    "tokens-grown": sft("tiny", lora__targets=["v_proj"], **WITH_TOKENS),
    "tokens-all-weights": sft("tiny", lora__rank=0, **WITH_TOKENS),
}
KINDS = ["saved-embeddings", "grown-in-full", "kept-tied", "bias", "replicated", "pissa"]
FURTHER = {f"further-{kind}": sft(kind) for kind in KINDS}
DROPOUT = sft("tied", **EVERYTHING, lora__dropout=0.3)
OTHERS = {
    "dropout": DROPOUT,
    "stopped-dropout": DROPOUT,
    "stopped-tokens-grown": NEW["tokens-grown"],
    "stopped-tokens-all-weights": NEW["tokens-all-weights"],
    "merged-grown": sft("grown-in-full", lora__rank=0),
    "dpo": sft("tied", objective="dpo", **EVERYTHING, lora__dropout=0.3),
    "dpo-further": sft("grown-rows", objective="dpo"),
    "ppo": sft(
        "tiny", objective="ppo", data__add_tokens=TOKENS, train__steps=1, lora__modules_to_save=BOTH_ENDS
    ),
}
CASES = NEW | FURTHER | OTHERS
STOPPED = [name for name in CASES if name.startswith("stopped-")]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = write_post_training_project(tmp_path_factory.mktemp("adapters"))
    rows = [{"prompt": f"q{n}<a>", "completion": "a<b>" + "b" * n} for n in range(12)]
    (root / "tokens.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    save_base(root / "tied", True)
    save_base(root / "untied", False)
    save_small("qwen3_moe", root / "experts")
    for kind in [*KINDS, "grown-rows"]:
        save_adapter(root / "tied", kind, root / kind)
    return root


@pytest.fixture(scope="module")
def runs(root):
    faults = dict.fromkeys(CASES, CHUNKED)
    found = train_all(create_all(root, CASES), root, faults=faults | dict.fromkeys(STOPPED, STOPS))
    return found | train_all([resumed(root, name) for name in STOPPED], root, faults=faults)


def start_plainly(root, name):
    """Build the model that the run begins with, from transformers and peft alone."""
    settings = project_at(root, CASES[name]).settings
    if name in FURTHER:
        return load_plainly(root / settings.model, is_trainable=True)
    model = AutoModelForCausalLM.from_pretrained(
        next((root / ".wb").glob("tiny*")) if settings.model == "tiny" else root / settings.model
    )
    rows = None
    if settings.data.add_tokens:
        means = [
            getattr(model, end)().weight.mean(0) for end in ("get_input_embeddings", "get_output_embeddings")
        ]
        model.resize_token_embeddings(max(model.config.vocab_size, NEW_IDS[-1] + 1), mean_resizing=False)
        for layer, mean in zip((model.model.embed_tokens, model.lm_head), means, strict=True):
            layer.weight.data[NEW_IDS] = mean
        rows = dict.fromkeys(BOTH_ENDS, NEW_IDS)
    if not settings.lora.rank:
        return model
    config = peft.LoraConfig(
        r=2,
        lora_alpha=4,
        target_modules=settings.lora.targets or "all-linear",
        use_dora=settings.lora.dora,
        use_rslora=settings.lora.rslora,
        modules_to_save=settings.lora.modules_to_save or None,
        trainable_token_indices=rows,
    )
    torch.manual_seed(settings.seed)
    with warnings.catch_warnings(action="ignore"):
        return peft.get_peft_model(model, config)


def mean_loss(model, examples):
    total = count = 0
    for example in examples:
        labels = torch.tensor(example.labels[1:])
        logits = model(input_ids=torch.tensor(example.input_ids)[None]).logits[0, :-1]
        total += torch.nn.functional.cross_entropy(logits.double(), labels, reduction="sum")
        count += (labels >= 0).sum()
    return total / count


def held_out(root, run):
    return list(*reopen_dataset(project_at(root), run.job.data).eval.values())


@pytest.mark.parametrize("name", NEW | FURTHER)
def test_losses_and_gradients_are_pefts(root, runs, name):
    assert runs[name].status == "finished", runs[name].outcome
    model, dataset = start_plainly(root, name), reopen_dataset(project_at(root), runs[name].job.data)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, LR, weight_decay=0)
    for step, entry in enumerate(runs[name].metrics, 1):
        loss = mean_loss(model, [dataset.train[index] for index in dataset.batch(step)])
        loss.backward()
        norm = torch.nn.utils.get_total_norm([weight.grad for weight in trained])
        assert (entry["loss"], entry["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-3)
        optimizer.step()
        optimizer.zero_grad()
    expected = mean_loss(model, held_out(root, runs[name])).item()
    assert runs[name].metrics[STEPS - 1]["eval_loss"] == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("name", NEW | FURTHER)
def test_the_result_has_the_loss_that_the_run_reported(root, runs, name, monkeypatch, capsys, tmp_path):
    run, examples = runs[name], held_out(root, runs[name])
    reported = pytest.approx(run.metrics[-1]["eval_loss"], rel=1e-4)
    load = AutoModelForCausalLM.from_pretrained if name == "tokens-all-weights" else load_plainly
    assert mean_loss(load(run.run.model), examples).item() == reported
    assert json.loads(call(monkeypatch, capsys, root, "eval", name, "--json")[1])["loss"] == reported

    run.run.model.rename(tmp_path / "model")  # so that the checkpoint has only the first model to go by
    try:
        code, _, errors = call(monkeypatch, capsys, root, "export", name, tmp_path / "out")
    finally:
        (tmp_path / "model").rename(run.run.model)
    assert (code, "warning" in errors) == (0, False), errors
    assert mean_loss(AutoModelForCausalLM.from_pretrained(tmp_path / "out"), examples).item() == reported
    if name.startswith("tokens"):
        assert AutoTokenizer.from_pretrained(tmp_path / "out")("<a><b>").input_ids == NEW_IDS
        assert (
            call(monkeypatch, capsys, root, "chat", name, "--prompt", "<a>", "--max-new-tokens", "2")[0] == 0
        )


@pytest.mark.parametrize("name", STOPPED)
def test_a_resume_is_exact(runs, name):
    whole = runs[name.removeprefix("stopped-")]
    assert column(runs[name], "loss") == column(whole, "loss")
    torch.testing.assert_close(weights(runs[name]), weights(whole), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "base", "tokens"),
    [("merged-grown", "grown-in-full", "[]"), ("tokens-all-weights", "tiny", json.dumps(TOKENS))],
)
def test_a_checkpoint_with_more_tokens_than_its_base_is_exported_outside_its_run(
    root, runs, monkeypatch, capsys, tmp_path, name, base, tokens
):
    run, out = runs[name].run, tmp_path / "out"
    checkpoint = shutil.copytree(run.checkpoint(STEPS), tmp_path / "checkpoint")
    options = ["--model", base, "--set", f"data.add_tokens={tokens}"]
    code, _, errors = call(monkeypatch, capsys, root, "export", checkpoint, out, *options)
    assert code == 0, errors
    exported, trained = (AutoModelForCausalLM.from_pretrained(folder) for folder in (out, run.model))
    torch.testing.assert_close(exported.state_dict(), trained.state_dict(), rtol=0, atol=0)
    vocabulary = AutoTokenizer.from_pretrained(out).get_vocab()
    assert vocabulary == AutoTokenizer.from_pretrained(run.model).get_vocab()
    assert len(vocabulary) == exported.config.vocab_size


def test_dropout_acts_in_training_alone(root, runs):
    model = load_plainly(runs["dropout"].run.model)
    assert model.active_peft_config.lora_dropout == 0.3
    expected = mean_loss(model, held_out(root, runs["dropout"])).item()
    assert runs["dropout"].metrics[-1]["eval_loss"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(("name", "start"), [("dpo", "tied"), ("dpo-further", "grown-rows")])
def test_the_reference_is_the_model_as_it_began(root, runs, name, start):
    run = runs[name]
    reference = (
        load_plainly(root / start)
        if name == "dpo-further"
        else AutoModelForCausalLM.from_pretrained(root / start)
    )
    policy, losses = load_plainly(run.run.model), []

    def gain(example):
        return (mean_loss(reference, [example]) - mean_loss(policy, [example])) * (
            example.labels[1:] >= 0
        ).sum()

    for pair in held_out(root, run):
        losses.append(-torch.nn.functional.logsigmoid(0.1 * (gain(pair) - gain(pair.rejected))).item())
    assert run.metrics[0]["loss"] == pytest.approx(math.log(2), abs=1e-5)
    assert run.metrics[-1]["eval_loss"] == pytest.approx(sum(losses) / len(losses), rel=1e-3)


def test_a_critic_shares_the_policys_tokens_and_settings(runs):
    assert runs["ppo"].status == "finished"
    assert weights(runs["ppo"])["model/base_model.model.lm_head.weight"].shape[0] == NEW_IDS[-1] + 1
