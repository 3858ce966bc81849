import json

import pytest

from tests.cli import shared_data
from tests.projects import create, write_project
from tests.worker.many import train_all
from workbench.config.document import Document, dotted
from workbench.config.project import Override, build, read_document
from workbench.ds.additions import leaves
from workbench.ds.importing import settings_from
from workbench.ds.lint import check
from workbench.ds.plan import make_plan
from workbench.ds.render import render
from workbench.errors import WorkbenchError
from workbench.hardware import Hardware

CONFIG = {
    "train_micro_batch_size_per_gpu": 2,
    "gradient_accumulation_steps": 3,
    "gradient_clipping": 0.5,
    "bfloat16": {"enabled": True},
    "optimizer": {"type": "Adam", "params": {"lr": 1e-4, "betas": [0.8, 0.9], "bias_correction": True}},
    "scheduler": {"type": "WarmupDecayLR", "params": {"warmup_num_steps": 5, "total_num_steps": 50}},
    "zero_optimization": {"stage": 2, "cpu_offload": True, "overlap_comm": True, "sub_group_size": 9},
    "steps_per_prnt": 1,
    "sparse_attention": {},
}


def imported(folder, config):
    (folder / "ds.json").write_text(config if isinstance(config, str) else json.dumps(config))
    overrides, findings = settings_from(folder / "ds.json")
    return {dotted(override.key): override.value for override in overrides}, findings


def test_each_key_moves_to_its_owner_or_to_the_overrides_or_is_named(tmp_path):
    values, findings = imported(tmp_path, CONFIG)
    assert values == {
        "train.micro_batch_size": 2,
        "train.batch_size": 6,
        "train.max_grad_norm": 0.5,
        "train.lr": 1e-4,
        "train.warmup": 5,
        "train.steps": 50,
        "train.schedule": "linear",
        "dtype": "bf16",
        "deepspeed.zero_stage": 2,
        "deepspeed.offload": "optimizer",
        "deepspeed.overrides.optimizer.type": "Adam",
        "deepspeed.overrides.optimizer.params.betas": [0.8, 0.9],
        "deepspeed.overrides.zero_optimization.overlap_comm": True,
    }
    left_out = {finding.where.rpartition(".")[2] for finding in findings if "left out" in finding.message}
    assert left_out == {"bias_correction", "sub_group_size", "steps_per_prnt", "sparse_attention"}


def test_a_learning_rate_with_no_scheduler_is_said_to_get_one(tmp_path):
    _, findings = imported(tmp_path, {key: value for key, value in CONFIG.items() if key != "scheduler"})
    assert "train.schedule to constant" in next(x.fix for x in findings if x.where == "scheduler")


@pytest.mark.parametrize("steps", ["${STEPS}", [1], {}])
def test_a_number_of_steps_that_is_no_number_is_left_out(tmp_path, steps):
    scheduler = {"type": "WarmupDecayLR", "params": {"total_num_steps": steps}}
    values, findings = imported(tmp_path, CONFIG | {"scheduler": scheduler})
    assert "train.steps" not in values and values["train.schedule"] == "linear"
    assert [x.level for x in findings if x.where == "scheduler.params.total_num_steps"] == ["warning"]


def test_an_unknown_key_that_is_only_a_warning_is_left_out_too(tmp_path):
    values, findings = imported(tmp_path, CONFIG | {"my_framework": {"a": 1}})
    assert not any("my_framework" in key for key in values)
    assert "left out" in next(x.message for x in findings if x.where == "my_framework")


@pytest.mark.parametrize(
    "text", ['{"fp16": {"enabled": true}, "bf16": {"enabled": true}}', '{"a": 1, "a": 2}', '{"a": ']
)
def test_a_file_with_no_one_meaning_is_refused(tmp_path, text):
    with pytest.raises(WorkbenchError, match=r"ds\.json:1"):
        imported(tmp_path, text)


@pytest.mark.real
def test_every_public_config_becomes_a_project_that_trains(tmp_path):
    write_project(tmp_path)
    short = {"train.steps": 2, "train.batch_size": 2, "data.eval_fraction": 0, "data.block_size": 16}
    short |= {"samples.every": 0, "train.stats_every": 0, "train.keep_checkpoints": 1}
    attempts, kinds = [], set()
    for number, path in enumerate(sorted(shared_data("deepspeed-configs").iterdir())):
        overrides, findings = settings_from(path)
        project = build(tmp_path, Document("", "wb.yaml"), overrides)
        config, remarks = render(project, make_plan(project, Hardware())[0])
        assert not [remark for remark in remarks if remark.level == "error"]
        kept = {dotted(override.key[2:]) for override in overrides}
        for key, value in leaves(check.read(path).values):
            is_named = any(dotted(key).startswith(finding.where) for finding in findings)
            is_owned = key[-1] in OWNED or key[0] in ("scheduler", "torch_autocast")
            assert value == "auto" or dotted(key) in kept or is_named or is_owned, (path, key)
        # Only a config that brings a key not yet trained with is trained.
        own = {key for key, _ in leaves(config)}
        if not own <= kinds:
            kinds |= own
            overrides += [Override(tuple(key.split(".")), value, "--set") for key, value in short.items()]
            attempts.append(create(build(tmp_path, read_document(tmp_path), overrides), f"run-{number}"))
    for name, run in train_all(attempts, tmp_path).items():
        assert run.status == "finished", (name, run.error)


OWNED = {
    "train_batch_size", "train_micro_batch_size_per_gpu", "gradient_clipping", "lr", "weight_decay",
    "enabled", "stage", "device", "cpu_offload", "torch_adam",
}  # fmt: skip
