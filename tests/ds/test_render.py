import itertools
import json

import pytest
import torch

from tests.cli import shared_data
from tests.projects import project_at
from workbench.ds.plan import make_plan
from workbench.ds.render import render
from workbench.dtypes import DTYPES
from workbench.errors import WorkbenchError
from workbench.hardware import Hardware

SHARDINGS = [(stage, "none") for stage in range(4)] + [
    (1, "optimizer"),
    (2, "optimizer"),
    (3, "optimizer"),
    (3, "all"),
]


def rendered(root, changes=None, role="train", steps=None):
    project = project_at(root, changes)
    return render(project, make_plan(project, Hardware())[0], role, steps)[0]


def refusal(root, changes, **options):
    with pytest.raises(WorkbenchError) as caught:
        rendered(root, changes, **options)
    return str(caught.value)


def with_file(root, name, text):
    (root / name).write_text(text)
    return {"deepspeed.template": name}


@pytest.mark.parametrize(
    ("dtype", "sharding", "role"), [*itertools.product(DTYPES, SHARDINGS, ["train", "eval"])]
)
def test_deepspeed_reads_what_was_asked_for(tmp_path, dtype, sharding, role):
    from deepspeed.runtime.config import DeepSpeedConfig

    stage, offload = sharding
    changes = {"dtype": dtype, "deepspeed.zero_stage": stage, "deepspeed.offload": offload}
    config = rendered(tmp_path, changes, role)
    assert set(config) & set(DTYPES) == {dtype} - {"fp32"}
    assert ("loss_scale" in json.dumps(config)) == (dtype == "fp16" and role == "train")
    parsed = DeepSpeedConfig(config)
    assert (parsed.float16_config.enabled, parsed.bfloat16_config.enabled) == (
        dtype == "fp16",
        dtype == "bf16",
    )
    trained_stage = stage if dtype == "fp32" else max(stage, 1)
    assert parsed.zero_config.stage == (trained_stage if role == "train" or stage == 3 else 0)
    assert bool(parsed.zero_config.offload_optimizer) == (offload != "none" and role == "train")
    assert bool(parsed.zero_config.offload_param) == (offload == "all")


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=list(DTYPES))
def test_the_table_of_dtypes_agrees_with_torch(dtype):
    facts = torch.finfo(getattr(torch, dtype.torch_name))
    assert (dtype.bytes * 8, dtype.largest, dtype.epsilon) == (facts.bits, facts.max, facts.eps)


@pytest.mark.parametrize(
    ("overrides", "owner"),
    [
        ({"fp16": {"enabled": True}}, "dtype"),
        ({"bfloat16": {"enabled": False}}, "dtype"),
        ({"train_batch_size": 3}, "train.batch_size"),
        ({"gradient_clipping": 0}, "train.max_grad_norm"),
        ({"zero_optimization.stage": 3}, "deepspeed.zero_stage"),
        ({"zero_optimization": {"offload_optimizer": {"device": "cpu"}}}, "deepspeed.offload"),
        ({"torch_autocast": {"enabled": True}}, "dtype"),
        ({"bf16": {"check_grad_overflow": False}}, "non-finite"),
        ({"zero_optimization": None}, "mapping"),
    ],
)
def test_a_contradiction_names_both_sides(tmp_path, overrides, owner):
    message = refusal(tmp_path, {"dtype": "bf16", "deepspeed.overrides": overrides})
    assert f"deepspeed.overrides.{next(iter(overrides))}" in message
    assert owner in message


def test_every_conflict_is_shown_with_its_source(tmp_path):
    (tmp_path / "wb.yaml").write_text("train:\n  lr: 5e-5\n  steps: 260\n")
    config = {"optimizer": {"params": {"lr": 1e-4}}, "scheduler": {"params": {"total_num_steps": 0}}}
    message = refusal(tmp_path, with_file(tmp_path, "ds.json", json.dumps(config)))
    assert "ds.json:1: optimizer.params.lr: is 0.0001, but wb.yaml:2: train.lr is 5e-05" in message
    assert "ds.json:1: scheduler.params.total_num_steps: is 0, but wb.yaml:3: train.steps is 260" in message


def test_auto_takes_wbs_value_and_other_keys_are_kept(tmp_path):
    own = {
        "train_batch_size": "auto",
        "fp16": {"enabled": "auto", "loss_scale": 0},
        "bf16": {"enabled": "Auto"},
        "scheduler": {"type": "WarmupCosineLR"},
        "zero_optimization": {"stage": 2, "overlap_comm": True, "reduce_bucket_size": "auto"},
    }
    changes = with_file(tmp_path, "ds.json", "\ufeff" + json.dumps(own)) | {"dtype": "bf16"}
    expected = rendered(tmp_path, {"dtype": "bf16"}) | {"steps_per_print": 5}
    expected["zero_optimization"]["overlap_comm"] = True
    assert rendered(tmp_path, changes | {"deepspeed.overrides": {"steps_per_print": 5}}) == expected


def test_wb_saves_zero_3s_weights_itself_so_no_warning_says_otherwise(tmp_path):
    changes = {
        "deepspeed.zero_stage": 3,
        "deepspeed.overrides.zero_optimization.stage3_gather_16bit_weights_on_model_save": False,
        "deepspeed.overrides.zero_optimization.allgather_partitions": True,
    }
    project = project_at(tmp_path, changes)
    _, findings = render(project, make_plan(project, Hardware())[0])
    assert [x.where.rpartition(".")[2] for x in findings] == ["allgather_partitions"]


def test_a_contradiction_is_not_excused_on_resuming(tmp_path):
    trained_with = rendered(tmp_path)
    project = project_at(tmp_path, {"deepspeed.overrides.gradient_clipping": 7})
    with pytest.raises(WorkbenchError, match=r"train\.max_grad_norm"):
        render(project, make_plan(project, Hardware())[0], trained_with=trained_with)


@pytest.mark.parametrize("name", ["max_live_parameters", "stage3_max_live_parameters"])
def test_a_key_under_its_other_name_replaces_the_built_in_one(tmp_path, name):
    from deepspeed.runtime.config import DeepSpeedConfig

    changes = {"deepspeed.zero_stage": 3, f"deepspeed.overrides.zero_optimization.{name}": 7}
    assert DeepSpeedConfig(rendered(tmp_path, changes)).zero_config.max_live_parameters == 7


def test_a_template_sees_the_plan_and_the_partials(tmp_path):
    text = '{ {% include "precision/" ~ dtype ~ ".j2" %} "steps_per_print": {{ micro_batch_size * 10 }} }'
    config = rendered(tmp_path, with_file(tmp_path, "own.j2", text) | {"dtype": "fp16"})
    assert (config["steps_per_print"], config["fp16"]["enabled"]) == (80, True)


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.j2", "{\n{{ ''.__class__.__mro__ }}}", "a.j2:2: the template failed.*unsafe"),
        ("a.j2", "{\n\n{{ zero }}}", "a.j2:3: .*'zero' is undefined"),
        ("a.j2", "{\n{% if %}}", "a.j2:2"),
        ("a.j2", '{% include "../project/gitignore" %}', "the template failed"),
        ("a.j2", "{% for _ in range(99999) %}{{ 'a' * 99 }}{% endfor %}", "1 MiB"),
        ("a.json", '{"a": 1,\n}', "line 2"),
        ("a.json", '{"a": 1, "a": 2}', "twice"),
        ("a.json", '{"a": NaN}', "not valid JSON"),
        ("a.json", "[]", "should be an object"),
        ("a.json", '{"a":' * 5000, "not valid JSON"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_template_is_named(tmp_path, name, text, expected):
    with pytest.raises(WorkbenchError, match=expected):
        rendered(tmp_path, with_file(tmp_path, name, text))


@pytest.mark.real
def test_public_configs_render_as_deepspeed_accepts_or_are_refused(tmp_path):
    from deepspeed.runtime.config import DeepSpeedConfig

    def refusal_of(config):
        try:
            DeepSpeedConfig(config)
        except Exception as error:
            return str(error)

    accepted = 0
    for path in shared_data("deepspeed-configs").iterdir():
        for stage, offload in SHARDINGS:
            changes = {
                "deepspeed.template": str(path),
                "deepspeed.zero_stage": stage,
                "deepspeed.offload": offload,
            }
            try:
                config = rendered(tmp_path, changes | {"dtype": "bf16"})
            except WorkbenchError as error:
                assert path.name in str(error)
            else:
                if reason := refusal_of(
                    config
                ):  # then for an error of the file's own, and none that wb added
                    own = json.loads(path.read_text())
                    assert reason in [refusal_of({"train_batch_size": 1, key: own[key]}) for key in own]
                else:
                    assert DeepSpeedConfig(config).bfloat16_config.enabled
                    accepted += 1
    assert accepted >= 15
