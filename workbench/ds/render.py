"""DeepSpeed's JSON: the built-in template, under the project's own, under its overrides."""

from collections.abc import Iterator
from typing import Any

from workbench.config.document import Key, dotted, put
from workbench.config.project import Project
from workbench.ds import templating
from workbench.ds.ownership import claims, conflicts
from workbench.ds.plan import Plan
from workbench.dtypes import DTYPES, canonical
from workbench.errors import WorkbenchError
from workbench.findings import Finding


def _variables(project: Project, plan: Plan, role: str) -> dict[str, Any]:
    train, offload = project.settings.train, project.settings.deepspeed.offload
    return {
        "role": role,
        "dtype": plan.dtype,
        # An engine with no optimizer has nothing to shard but its weights.
        "zero_stage": plan.zero_stage if role == "train" or plan.zero_stage == 3 else 0,
        "offload_optimizer": offload != "none",
        "offload_parameters": offload == "all",
        "pin_memory": plan.device == "cuda",
        "world_size": plan.world_size,
        "micro_batch_size": plan.micro_batch_size,
        "gradient_accumulation_steps": plan.accumulation_steps,
        # DeepSpeed insists on the product. Where it is above batch_size, the spare places stay empty.
        "train_batch_size": plan.micro_batch_size * plan.accumulation_steps * plan.world_size,
        "lr": train.lr,
        "weight_decay": train.weight_decay,
        "max_grad_norm": train.max_grad_norm,
    }


def _leaves(tree: dict[str, Any], prefix: Key = ()) -> Iterator[tuple[Key, Any]]:
    for name, value in tree.items():
        key = (*prefix, *name.split("."))
        if isinstance(value, dict):
            yield from _leaves(value, key)
        elif str(value).strip().lower() != "auto":  # Hugging Face's word for "the trainer's own value"
            yield key, value


def _additions(project: Project, variables: dict[str, Any]) -> Iterator[tuple[str, Key, Any]]:
    """Each value that the project asks for, with its place."""
    name = project.settings.deepspeed.template
    if name:
        if not project.path(name).is_file():
            raise WorkbenchError(
                f"no file {name}", where=project.where("deepspeed.template"), fix="Correct the path."
            )
        for key, value in _leaves(templating.from_file(project.path(name), name, variables)):
            yield f"{name}: {dotted(key)}", key, value
    for key, value in _leaves(project.settings.deepspeed.overrides):
        yield project.where(f"deepspeed.overrides.{dotted(key)}"), key, value


def render(
    project: Project, plan: Plan, role: str = "train", steps: int | None = None
) -> tuple[dict[str, Any], list[Finding]]:
    variables = _variables(project, plan, role)
    config = templating.built_in(role, variables)
    if role != "train":
        return config, []
    owned = claims(project, plan, steps or project.settings.train.steps)
    own_values = dict(_leaves(config))
    sections = {key[:length] for key in own_values for length in range(1, len(key))}
    problems, findings, extra = [], [], {}
    for place, key, value in _additions(project, variables):
        key = ("bf16", *key[1:]) if key[0] == "bfloat16" else key
        claim = owned.get(dotted(key))
        if key in own_values and value == own_values[key]:
            extra[key] = value
        elif key in sections or (len(key) == 1 and canonical(str(key[0])) in DTYPES):
            problems.append(f"{place} should be a mapping")
        elif problem := conflicts(dotted(key), value, project, claim):
            problems.append(f"{place} {problem}")
        elif not claim:
            extra[key] = value
        if key == ("scheduler", "type"):
            findings.append(
                Finding("note", place, "left out: the rate follows train.schedule and train.warmup")
            )
    if problems:
        raise WorkbenchError(
            "\n  ".join(["DeepSpeed's settings contradict wb's", *problems]),
            fix='Keep each value in wb.yaml alone: on DeepSpeed\'s side, remove it or write "auto".',
        )
    _merge(config, extra, plan)
    return config, findings


def _merge(config: dict[str, Any], extra: dict[Key, Any], plan: Plan) -> None:
    if str(extra.get(("optimizer", "type"), "adam")).lower() not in ("adam", "adamw"):
        params = config["optimizer"]["params"]
        config["optimizer"]["params"] = {name: params[name] for name in ("lr", "weight_decay")}
        config["zero_allow_untested_optimizer"] = True
    unused_blocks = {"scheduler", *DTYPES} - {plan.dtype}
    for key, value in extra.items():
        if key[0] == "zero_optimization":  # DeepSpeed takes these under either name, but not under both
            name = str(key[-1]).replace("gather_fp16", "gather_16bit").removeprefix("stage3_")
            config["zero_optimization"].pop(f"stage3_{name}", None)
        if key[0] not in unused_blocks:
            put(config, key, value)
