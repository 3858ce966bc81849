"""The check's verdicts beside those of DeepSpeed itself."""

import copy
import json
import random
from unittest.mock import patch

import pytest

from tests.cli import shared_data
from tests.ds.engines import try_all
from workbench.config.document import dotted, put
from workbench.ds.additions import entries
from workbench.ds.lint import check, keys

VALUES = [True, False, None, 0, -1, 3, 0.5, 5e8, "7", "yes", "nonsense", "", [], [1], {}, {"nonsense": 1}]


def config_of(changes):
    config = {"train_batch_size": 1}
    for key, value in changes.items():
        put(config, tuple(key.split(".")), value)
    return json.loads(json.dumps(config))


def errors(config, world_size=1):
    return [x.where for x in check.check(config, world_size).findings if x.level == "error"]


def refusal(config):
    from deepspeed.runtime.config import DeepSpeedConfig

    try:
        with patch("deepspeed.utils.logger.disabled", True):
            DeepSpeedConfig(copy.deepcopy(config))
    except Exception as error:
        return repr(error)


def test_the_key_list_is_deepspeeds():
    from tests.ds.deepspeed_keys import as_text, generate

    assert as_text(generate()) == keys.KEYS_FILE.read_text(), "run `python -m tests.ds.deepspeed_keys`"


def test_at_every_key_a_value_that_deepspeed_refuses_is_an_error():
    missed, invented = [], []
    for key, spec in [*keys.table("keys").items(), *((key, {}) for key in keys.table("removed"))]:
        for value in [*VALUES, "auto"] if spec.get("lax") else VALUES:
            config = config_of({key: value})
            refused, found = refusal(config), errors(config)
            if refused and not found and "CUDA" not in refused:  # a limit of this machine, not of the file
                missed.append((key, value, refused))
            # Where pydantic alone judges a value, the check agrees both ways.
            if spec.get("lax") and not spec.get("strict") and key != "fp16.enabled" and found and not refused:
                invented.append((key, value))
    assert (missed, invented) == ([], [])


def test_combinations_that_deepspeed_refuses_are_errors():
    choices = {
        "fp16.enabled": [True], "bf16.enabled": [True], "torch_autocast.enabled": [True],
        "fp16.loss_scale": [0, 128], "fp16.loss_scale_window": [0], "fp16.min_loss_scale": [0],
        "fp16.fp16_master_weights_and_grads": [True], "bf16.bf16_master_weights_and_grads": [True],
        "bf16.bf16_optimizer_states": [True], "data_types.grad_accum_dtype": ["fp32", "bf16"],
        "gradient_allreduce_op": ["sum"], "compile.deepcompile": [True], "optimizer.type": ["Muon", "Adam"],
        "train_batch_size": [4, 6], "train_micro_batch_size_per_gpu": [2, 4],
        "gradient_accumulation_steps": [2],
        "zero_optimization.offload_optimizer.ratio": [0.5], "zero_optimization.reflow": [{}],
        "zero_optimization.zenflow": [{}], "zero_optimization.cpu_offload": [True, False],
        "zero_optimization.compute_grad_norm": [False], "zero_optimization.max_live_parameters": [1],
        "zero_optimization.stage3_max_live_parameters": [1],
    }  # fmt: skip
    rng, refused = random.Random(0), 0
    for _ in range(1000):
        changes = {"zero_optimization.stage": rng.choice([0, 1, 2, 3, 3])}
        changes |= {"zero_optimization.offload_optimizer.device": "cpu"} if rng.random() < 0.5 else {}
        changes |= {"bf16.enabled": True} if rng.random() < 0.5 else {}
        changes |= {key: rng.choice(choices[key]) for key in rng.sample(list(choices), 3)}
        if why := refusal(config_of(changes)):
            assert errors(config_of(changes)), (changes, why)
            refused += 1
    assert refused > 200


SGD = {"optimizer": {"type": "SGD", "params": {"lr": 1}}, "zero_allow_untested_optimizer": True}
ADAM = {"optimizer.type": "AdamW", "optimizer.params.torch_adam": True}
ZERO = "zero_optimization."
# DeepSpeedConfig takes every one of these. The last key is the one to blame.
LATE = [
    {"optimizer.type": "AdamWW"},
    ADAM | {"optimizer.params.max_grad_norm": 1},
    ADAM | {"optimizer.params.learning_rate": 1},
    ADAM | {"optimizer.params.bias_correction": True},
    ADAM | {"optimizer.params.lr": -1},
    ADAM | {"optimizer.params.lr": "1e-4"},
    ADAM | {"optimizer.params.betas": [0.9, 1.5]},
    {f"{ZERO}stage": 1, "optimizer.type": "SGD"},
    {"scheduler.params": {}, "scheduler.type": "WarmupLinearLR"},
    {"scheduler.type": "WarmupDecayLR", "scheduler.params": {}},
    {"scheduler.type": "WarmupLR", "scheduler.params.warmup_num_steps": 0},
    {"scheduler.type": "WarmupLR", "scheduler.params.total_num_steps": 9},
    {f"{ZERO}stage": 2, "prescale_gradients": True},
    {f"{ZERO}stage": 3, "gradient_predivide_factor": 2},
    {f"{ZERO}stage": 2, f"{ZERO}allgather_bucket_size": 7},
    {f"{ZERO}stage": 1, f"{ZERO}legacy_stage1": True},
    {f"{ZERO}stage": 2, f"{ZERO}compute_grad_norm": False},
    {f"{ZERO}stage": 1, f"{ZERO}overlap_comm": True, "managed_gradient_accumulation": False},
    {"bf16.enabled": True, "data_types.grad_accum_dtype": "fp32"},
    {"bf16.enabled": True, "data_types.param_dtype": "fp16"},
    {"bf16.enabled": True, "data_types.grad_accum_dtype": "fp64"},
    {"steps_per_print": 0},
    {"gradient_clipping": "1.0"},
]
ALLOWED = [
    {f"{ZERO}stage": 1, "prescale_gradients": True, "gradient_predivide_factor": 2},
    {f"{ZERO}stage": 2, f"{ZERO}reduce_scatter": False, "prescale_gradients": True},
    {f"{ZERO}stage": 2, f"{ZERO}compute_grad_norm": False, "gradient_clipping": 0},
    {f"{ZERO}stage": 1, "bf16.enabled": True, "data_types.grad_accum_dtype": "fp32"},
    {"scheduler.type": "StepLR", "scheduler.params.step_size": 3},
]
HALF = SGD | {"fp16.enabled": True, "fp16.loss_scale": 256, "gradient_clipping": 0}
SILENT = [
    HALF,
    HALF | {f"{ZERO}stage": 1},
    {f"{ZERO}stage": 3},
    {f"{ZERO}stage": 3, f"{ZERO}stage3_gather_16bit_weights_on_model_save": True},
]


@pytest.mark.slow
def test_what_fails_late_or_silently_really_does(tmp_path):
    configs = [config_of(changes) for changes in LATE + ALLOWED + SILENT]
    results = iter(zip(configs, try_all(configs, tmp_path), strict=True))
    for changes, (config, result) in zip(LATE, results, strict=False):
        assert not refusal(config) and "refusal" in result, changes
        assert errors(config) == [list(changes)[-1]], result
    for _, (config, result) in zip(ALLOWED, results, strict=False):
        assert "refusal" not in result and not errors(config), (config, result)
    configs, (wrong, right, unsaved, saved) = zip(*results, strict=True)
    assert (wrong["update"], right["update"]) == (1 / 256, 1)
    assert (errors(configs[0]), errors(configs[1])) == (["fp16.enabled"], [])
    assert (unsaved["saved"], saved["saved"]) == (False, True)
    said = ["save no weights" in str(check.check(config).findings) for config in configs[2:]]
    assert said == [True, False]


def filled_in(config):
    """As Hugging Face's Trainer would, for a run in bf16."""
    config = copy.deepcopy(config)
    values = {"betas": [0.9, 0.99], "total_num_steps": 9, "bf16.enabled": True, "fp16.enabled": False}
    values |= dict.fromkeys(["lr", "eps", "warmup_min_lr", "warmup_max_lr", "weight_decay"], 0.001)
    batch = config.get("train_micro_batch_size_per_gpu")
    values["train_batch_size"] = batch if isinstance(batch, int) else 1
    for key, value in entries(config):
        if value == "auto":
            put(config, key, values.get(dotted(key), values.get(key[-1], 1)))
    return config


def public_configs():
    return {path.name: check.read(path).values for path in sorted(shared_data("deepspeed-configs").iterdir())}


@pytest.mark.real
def test_public_configs_have_an_error_where_deepspeed_refuses_them_or_trains_wrongly(tmp_path):
    configs, engines = public_configs(), {}
    assert len(configs) >= 60
    for name, written in configs.items():
        config = filled_in(written)
        if refusal(config):
            assert errors(written, None), name
        elif not any(word in json.dumps(config) for word in ('"nvme"', "zenflow", "autotp_size", '"Lamb"')):
            # Those need a compiler or several ranks, and so does DeepSpeed's own Adam.
            if config.get("optimizer", {}).get("type") in ("Adam", "AdamW"):
                config["optimizer"]["params"]["torch_adam"] = True
            if "reduce_bucket_size" in config.get("zero_optimization", {}):
                config["zero_optimization"]["reduce_bucket_size"] = 1000
            engines[name] = config
    assert len(engines) >= 40
    for name, result in zip(engines, try_all(list(engines.values()), tmp_path), strict=True):
        # A name in arg_mappings that is no key is passed over by the autotuner.
        found = [key for key in errors(configs[name], None) if ".arg_mappings." not in key]
        assert bool(found) == ("refusal" in result), (name, found, result)


def typos_of(name):
    middle = len(name) // 2
    swapped = name[: middle - 1] + name[middle] + name[middle - 1] + name[middle + 1 :]
    wrong = [
        name[:middle] + name[middle + 1 :],
        name + "x",
        swapped,
        name[:middle] + "q" + name[middle + 1 :],
    ]
    return {*wrong, name.upper(), name[1:], name[:-1]} - {name}


def with_typo(config, key, typo):
    config = section = copy.deepcopy(config)
    for name in key[:-1]:
        section = section[name]
    section[typo] = section.pop(key[-1])
    return config


def assert_typos_are_caught(config, at):
    known = check.check(config).spelling.values()
    for key in at:
        for typo in typos_of(key[-1]):
            where = dotted((*key[:-1], typo))
            if where in keys.table("keys") or typo == key[-1].strip():
                continue
            found = [x for x in check.check(with_typo(config, key, typo)).findings if x.where == where]
            assert found, where
            if dotted(key) in known:
                assert found[0].level == "error" and "Did you mean" in found[0].message, found


def test_a_typo_at_any_of_deepspeeds_keys_is_an_error():
    for key in keys.table("keys"):
        config = config_of({key: "auto"})
        assert_typos_are_caught(config, [tuple(key.split("."))])


@pytest.mark.real
def test_a_typo_at_any_key_of_a_public_config_is_caught():
    seen = set()
    for config in public_configs().values():
        reading = check.check(config)
        # What is inside a removed or unknown section is covered by the finding on that section.
        at = [
            key
            for key, _ in entries(config)
            if len(key) == 1 or dotted(key[:-1]) in reading.spelling.values()
        ]
        assert_typos_are_caught(config, set(at) - seen)
        seen.update(at)
        for key, _ in entries(config):
            assert key in at or any(x.where == key[0] for x in reading.findings), key
    assert len(seen) > 140
