"""Reads the keys out of DeepSpeed. `python -m tests.ds.deepspeed_keys` writes workbench/ds/lint/keys.json.

DeepSpeed has no whole schema. Some sections are pydantic models; the others show their keys to a dictionary
that records what is looked up in it. What neither reveals is added at the end, from DeepSpeed's constants.
"""

import enum
import inspect
import json
import types
import typing
from contextlib import suppress
from pathlib import Path

import pydantic
import torch
from deepspeed.comm.config import CommsLoggerConfig
from deepspeed.compile.config import CompileConfig
from deepspeed.inference.config import WeightQuantConfig
from deepspeed.monitor.config import DeepSpeedMonitorConfig
from deepspeed.ops import adagrad, adam, lamb, lion
from deepspeed.runtime import config as ds
from deepspeed.runtime import lr_schedules, precision_config
from deepspeed.runtime.data_pipeline import constants as data
from deepspeed.runtime.engine import DeepSpeedEngine
from deepspeed.runtime.model_checkpointing.config import VALID_VALUES
from deepspeed.runtime.quantization.config import SUBCHANNEL_BLOCK_SIZES, DeepSpeedQuantizationConfig
from deepspeed.runtime.tensor_parallel.config import TPTrainingConfig
from deepspeed.runtime.zero.config import DeepSpeedZeroConfig
from deepspeed.utils.config import DeepSpeedThroughputTimerConfig

from workbench.ds.lint.keys import KEYS_FILE

MODELS = {
    "zero_optimization": DeepSpeedZeroConfig,
    "fp16": precision_config.DeepSpeedFP16Config,
    "bf16": precision_config.DeepSpeedBF16Config,
    "comms_logger": CommsLoggerConfig,
    "compile": CompileConfig,
    "hybrid_engine": ds.HybridEngineConfig,
    "quantization": DeepSpeedQuantizationConfig,
    "tensor_parallel": TPTrainingConfig,
    "timers.throughput": DeepSpeedThroughputTimerConfig,
    "weight_quantization": WeightQuantConfig,
    **{name: field.annotation for name, field in DeepSpeedMonitorConfig.model_fields.items()},
}
TYPES = {
    bool: "bool", int: "int", float: "float", str: "str", Path: "str", list: "list", tuple: "list",
    dict: "dict", type(None): "null", torch.dtype: "python",
}  # fmt: skip


def _of_annotation(annotation):
    origin, members = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    if origin in (typing.Union, types.UnionType):
        parts = [_of_annotation(member) for member in members]
        merged = {name: value for part in parts for name, value in part.items()}
        return merged | {"types": [kind for part in parts for kind in part["types"]]}
    if origin is typing.Literal or isinstance(origin, enum.EnumType):
        choices = list(members) or [member.value for member in origin]
        return {"types": [TYPES[type(choices[0])]], "choices": choices}
    if issubclass(origin, pydantic.BaseModel):
        return {"types": ["dict"], "model": origin}
    items = {"items": _of_annotation(members[0])} if origin is list and members else {}
    return {"types": [TYPES[origin]], **items} if origin in TYPES else {}


def _of_model(prefix, model):
    yield prefix, {"types": ["dict"], "closed": True}
    for name, field in model.model_fields.items():
        spec = _of_annotation(field.annotation) | {"lax": True}
        if inner := spec.pop("model", None):
            yield from _of_model(f"{prefix}.{name}", inner)
            spec["closed"] = True
        elif isinstance(field.default, bool | int | float | str):
            spec["default"] = field.default
        spec |= {b: getattr(m, b) for m in field.metadata for b in ("ge", "gt", "le", "lt") if hasattr(m, b)}
        if (extra := field.json_schema_extra or {}).get("deprecated"):
            spec["replaced_by"] = extra.get("new_param", "")
        yield f"{prefix}.{name}", spec
        if field.alias:
            yield f"{prefix}.{field.alias}", {"same_as": name}


def _of_default(default):
    if default is None or default == "auto" or type(default) not in TYPES:
        return {}
    kind = "float" if type(default) is int else TYPES[type(default)]  # `0` is often written for `0.0`
    return {"types": [kind]} | ({} if kind in ("dict", "list") else {"default": default})


class Recorder(dict):
    """A config that holds nothing but the way to one key, and notes each key that is asked for."""

    def __init__(self, seen, prefix, way):
        self.seen, self.prefix = seen, prefix
        if way:
            self[way[0]] = Recorder(seen, f"{prefix}{way[0]}.", way[1:])

    def get(self, key, default=None):
        self.seen[self.prefix + key] = self.seen.get(self.prefix + key) or _of_default(default)
        return super().get(key, default)

    def __contains__(self, key):
        self.seen.setdefault(self.prefix + key, {})
        return super().__contains__(key)

    def keys(self):
        return self

    def __copy__(self):
        return self

    def __bool__(self):
        return True


def _looked_up():
    seen, tried = {}, set()
    while untried := sorted({"", *seen} - tried):
        for key in untried:
            config = Recorder(seen, "", key.split(".") if key else [])
            with suppress(Exception):  # the key was no section
                ds.DeepSpeedConfig(config.update(train_batch_size=1) or config)
        tried.update(untried)
    return seen | {key.rpartition(".")[0]: {"types": ["dict"]} for key in seen if "." in key}


def _named(prefix, *constants):
    return {f"{prefix}.{getattr(data, name)}": {} for name in constants}


def _read_later():
    """Keys that are read only once training starts, and limits that are code rather than declarations."""
    count, section = {"types": ["int", "null"], "ge": 1}, {"types": ["dict"]}
    whole = {"types": ["int"], "strict": True}
    dtype = {"types": ["str", "null"], "choices": [x for d in ds.DtypeEnum for x in d._all_values[1:]]}
    wire = {"types": ["str", "null"], "choices": ["fp16", "bf16", "fp32"], "any_case": True}
    sampling, ltd = "data_efficiency.data_sampling", "data_efficiency.data_routing.random_ltd"
    batching = [x for x in vars(data) if x.startswith("DYNAMIC_BATCHING_") and not x.endswith("_DEFAULT")]
    layers = "MODEL_MASK_NAME MODEL_TYPE MICRO_BATCH_SIZE GLOBAL_BATCH_SIZE HIDDEN_STATE_ORDER LAYER_NUM"
    layers += " LAYER_ID TOTAL_LAYER_NUM LAYER_TOKEN_LR_SCHEDULE"
    schedule = f"{ltd}.{data.RANDOM_LTD_SCHEDULER}"
    return {
        **dict.fromkeys([ds.TRAIN_BATCH_SIZE, ds.TRAIN_MICRO_BATCH_SIZE_PER_GPU, ds.STEPS_PER_PRINT], count),
        **dict.fromkeys([ds.GRADIENT_ACCUMULATION_STEPS, ds.VOCABULARY_SIZE], count),
        **dict.fromkeys(["sequence_parallel_size", "data_parallel_size"], count),
        **dict.fromkeys([ds.COMMUNICATION_DATA_TYPE, ds.SEQ_PARALLEL_COMMUNICATION_DATA_TYPE], wire),
        **{f"data_types.{x}": dtype for x in (ds.GRAD_ACCUM_DTYPE, ds.PARAM_DTYPE, ds.BUFFER_DTYPE)},
        **{f"pipeline.{name}": _of_default(value) for name, value in ds.get_pipeline_config({}).items()},
        **{f"{x}.type": {"types": ["str"]} for x in ("optimizer", "scheduler")},
        **{f"{x}.params": section for x in ("optimizer", "scheduler")},
        **_named(f"{sampling}.dynamic_batching", *batching),
        **_named(f"{sampling}.curriculum_learning", "CURRICULUM_LEARNING_CLUSTER_PATH"),
        **_named(f"{sampling}.curriculum_learning", "CURRICULUM_LEARNING_METRICS"),
        **_named(ltd, *(f"RANDOM_LTD_{name}" for name in layers.split())),
        **_named(schedule, "RANDOM_LTD_MIN_VALUE", "RANDOM_LTD_MAX_VALUE", "RANDOM_LTD_SCHEDULER_TYPE"),
        **_named(f"{schedule}.schedule_config", "RANDOM_LTD_REQUIRE_STEP", "RANDOM_LTD_INCREASE_STEP"),
        **dict.fromkeys([schedule, f"{schedule}.schedule_config", "autotuning.arg_mappings"], section),
        **{f"autotuning.{name}_dir": {"filled": True} for name in ("results", "exps")},
        **{
            f"checkpoint.{'' if name == 'tag_validation' else 'writer.'}{name}": {
                "types": ["str"], "choices": list(choices), "any_case": True
            }
            for name, choices in VALID_VALUES.items()
        },
        **{f"quantization.subchannel.{x}.block_size": {"choices": [0, *SUBCHANNEL_BLOCK_SIZES]}
           for x in ("forward", "dx", "dw")},
        **{f"zero_optimization.zenflow.{x}_interval": whole for x in ("select", "update")},
        **dict.fromkeys(["fp16.loss_scale_window", "fp16.min_loss_scale"], whole),
        **{f"zero_optimization.leaf_module.{x}": {"types": ["list", "str"]}
           for x in ("classes", "names", "name_suffixes")},
        **{f"{sampling}.dynamic_batching.max_{x}": whole for x in ("batch_size", "tokens")},
        "zero_optimization.leaf_module": {"types": ["dict", "null"]},
        "deterministic_mode": {"strict": True},
        "expert_parallel.load_balance_coeff": {"types": ["null"]},
        "zero_optimization.zenflow.select_strategy": {"choices": ["auto", "step", "epoch"]},
        "zero_optimization": {"types": ["dict", "bool"], "strict": True},
        "allgather_size": {"types": ["int"]},
        "datastates_ckpt": {"types": ["dict", "bool"]},
        "optimizer.legacy_fusion": {"types": ["bool"]},
        "bfloat16": {"same_as": "bf16"},
        "pipeline.use_reentrant": {"types": ["bool"]},
        "gradient_clipping": {"ge": 0},
        "gradient_predivide_factor": {"gt": 0},
        "gradient_allreduce_op": {"choices": list(ds.GRADIENT_ALLREDUCE_OP_SUPPORTED), "any_case": True},
        "torch_autocast.dtype": dtype | {"types": ["str"]},
        "torch_autocast.lower_precision_safe_modules": {"types": ["list"], "items": {"types": ["str"]}},
        "data_types.keep_in_fp32_modules": {"types": ["list"], "items": {"types": ["str"]}},
        "fp16.loss_scale": {"ge": 0, "strict": True},
    }  # fmt: skip


def _arguments(*classes, **more):
    """Name -> what it may be, for the constructors that `params` is passed to."""
    found = {name: _of_default(default) for name, default in more.items()}
    for kind in classes:
        for name, argument in list(inspect.signature(kind).parameters.items())[1:]:
            spec = {"required": True} if argument.default is argument.empty else _of_default(argument.default)
            found[name] = {key: value for key, value in spec.items() if key != "default"}
    return found


def _subclasses(module, base):
    return {
        name: _arguments(kind)
        for name, kind in sorted(vars(module).items())
        if inspect.isclass(kind) and issubclass(kind, base) and kind is not base and name[0] != "_"
    }


def generate():
    removed = [*ds._REMOVED_TOP_LEVEL_CONFIG_KEYS]
    keys = {key: spec for key, spec in _looked_up().items() if key.partition(".")[0] not in removed}
    removed += [f"zero_optimization.{name}" for name in ds._REMOVED_ZERO_CONFIG_KEYS]
    for prefix, model in MODELS.items():
        keys |= _of_model(prefix, model)
    for key, spec in _read_later().items():
        keys[key] = keys.get(key, {}) | spec
    switches = {"torch_adam": False, "adam_w_mode": True, "fp32_optimizer_states": None}
    muon = dict.fromkeys([*DeepSpeedEngine._MUON_HALF_KEYS, *DeepSpeedEngine._ADAM_HALF_KEYS])
    optimizers = dict.fromkeys(ds.DEEPSPEED_OPTIMIZERS) | {  # None: its arguments are another package's
        **dict.fromkeys(["adam", "adamw"], _arguments(adam.FusedAdam, **switches)),
        "torch_adam": _arguments(torch.optim.AdamW, **switches),
        "adagrad": _arguments(torch.optim.Adagrad, adagrad.DeepSpeedCPUAdagrad),
        "lamb": _arguments(lamb.FusedLamb),
        "lion": _arguments(lion.FusedLion, lion.DeepSpeedCPULion),
        "muon": _arguments(**muon, **switches, muon_lr=0.0, adam_lr=0.0),
    }
    by_torch = _subclasses(torch.optim, torch.optim.Optimizer)
    return {
        "removed": dict.fromkeys(removed, True),
        "keys": {key: keys[key] for key in sorted(keys) if key not in removed},
        "optimizer": {name: x for name, x in by_torch.items() if name.lower() not in optimizers} | optimizers,
        "scheduler": _subclasses(torch.optim.lr_scheduler, torch.optim.lr_scheduler.LRScheduler)
        | {name: _arguments(getattr(lr_schedules, name)) for name in lr_schedules.VALID_LR_SCHEDULES},
    }


def as_text(tables):
    """One entry a line, so that a new DeepSpeed gives a readable diff."""
    parts = [
        f'"{name}": {{\n' + ",\n".join(f"  {json.dumps({key: x})[1:-1]}" for key, x in table.items()) + "\n}"
        for name, table in tables.items()
    ]
    return "{\n" + ",\n".join(parts) + "\n}\n"


if __name__ == "__main__":
    KEYS_FILE.write_text(as_text(generate()))
