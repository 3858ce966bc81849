"""DeepSpeed's JSON: the built-in template, under the project's own, under its overrides."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from workbench.config.document import Key, dotted, put
from workbench.config.project import Project
from workbench.ds import templating
from workbench.ds.additions import OVERRIDES, Additions, additions_of, entries, is_auto, leaves
from workbench.ds.lint.check import check
from workbench.ds.lint.reading import AUTO, ParsedConfig
from workbench.ds.lint.rules import SAVES_NOTHING
from workbench.ds.ownership import claims, conflicts
from workbench.ds.plan import Plan
from workbench.dtypes import DTYPES, canonical
from workbench.errors import WorkbenchError
from workbench.findings import Finding

HiddenSize = Callable[[], int | None] | None
"""Called only if a value depends on it, since the model's config may have to be fetched."""

BY_HIDDEN_SIZE: dict[str, Callable[[int], int]] = {
    "zero_optimization.reduce_bucket_size": lambda size: size * size,
    "zero_optimization.stage3_prefetch_bucket_size": lambda size: 9 * size * size // 10,
    "zero_optimization.stage3_param_persistence_threshold": lambda size: 10 * size,
}
_ONE_OWNER = 'Keep each value in wb.yaml alone: on DeepSpeed\'s side, remove it or write "auto".'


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


def _from_model(key: Key, hidden_size: HiddenSize) -> int | None:
    """What Hugging Face makes of "auto" at this key."""
    rule = BY_HIDDEN_SIZE.get(dotted(key))
    size = hidden_size() if rule and hidden_size else None
    return rule(size) if rule and size else None


def assemble(
    project: Project, plan: Plan, steps: int | None = None, hidden_size: HiddenSize = None
) -> tuple[dict[str, Any], list[Finding]]:
    """The JSON for training, and all that is wrong with it, each at the line that caused it."""
    variables = _variables(project, plan, "train")
    config, additions = templating.built_in("train", variables), additions_of(project, variables)
    owned = claims(project, plan, steps or project.settings.train.steps)
    own_values = dict(leaves(config))
    sections = {key[:length] for key in own_values for length in range(1, len(key))}
    findings, extra, unused = [], {}, {}
    for key, value, place in additions.values:
        claim = owned.get(dotted(key))
        if is_auto(value) and (value := _from_model(key, hidden_size)) is None:
            unused[key] = AUTO
        elif key in own_values and value == own_values[key]:
            extra[key] = value
        elif key in sections or (len(key) == 1 and canonical(str(key[0])) in DTYPES):
            findings.append(Finding("error", message="should be a mapping", **place))
        elif problem := conflicts(dotted(key), value, project, claim):
            findings.append(Finding("error", message=problem, fix=_ONE_OWNER, **place))
        elif not claim:
            (unused if key[0] in {"scheduler", *DTYPES} - {plan.dtype} else extra)[key] = value
        if key == ("scheduler", "type"):
            message = "left out: the rate follows train.schedule and train.warmup"
            findings.append(Finding("note", message=message, **place))
    _merge(config, extra)
    for finding in check(config, plan.world_size).findings:
        # Short of an error, wb's loop makes up for what is said of its own settings, and it saves by itself.
        placed = additions.placed(finding)
        if finding.level == "error" or (placed and not finding.message.startswith(SAVES_NOTHING)):
            findings.append(placed or finding)
    return config, findings + _misspelt(unused, config, additions)


def _misspelt(unused: dict[Key, Any], config: dict[str, Any], additions: Additions) -> list[Finding]:
    """DeepSpeed never sees these keys, but a slip in one hides a value that was meant to count."""
    tree: dict[str, Any] = {}
    for key, value in unused.items():
        if key[0] != "scheduler":
            put(tree, key, value)
    return [
        placed
        for finding in ParsedConfig(tree).findings
        if finding.level == "error" and finding.where not in map(dotted, dict(entries(config)))
        if (placed := additions.placed(finding))
    ]


def render(
    project: Project,
    plan: Plan,
    role: str = "train",
    steps: int | None = None,
    hidden_size: HiddenSize = None,
    trained_with: dict[str, Any] | None = None,
) -> tuple[dict[str, Any], list[Finding]]:
    """Raises on any error. One that the run has already been `trained_with` is only a warning."""
    if role != "train":
        return templating.built_in(role, _variables(project, plan, role)), []
    config, findings = assemble(project, plan, steps, hidden_size)
    if trained_with:
        findings = [_excused(finding, config, trained_with) for finding in findings]
    errors = [finding for finding in findings if finding.level == "error"]
    if len(errors) == 1:
        raise WorkbenchError.of(errors[0])
    if errors:
        lines = [f"{error.place}: {error.message}" for error in errors]
        fixes = " ".join(dict.fromkeys(error.fix for error in errors if error.fix))
        raise WorkbenchError(
            "\n  ".join([f"{len(errors)} of DeepSpeed's settings are wrong", *lines]),
            fix=fixes,
            findings=errors,
        )
    return config, findings


def _excused(finding: Finding, config: dict[str, Any], before: dict[str, Any]) -> Finding:
    key = finding.where.removeprefix(f"{dotted(OVERRIDES)}.")
    now, then = ({dotted(at): value for at, value in entries(tree)}.get(key) for tree in (config, before))
    is_old = finding.level == "error" and finding.fix != _ONE_OWNER and now == then
    return replace(finding, level="warning") if is_old else finding


def _merge(config: dict[str, Any], extra: dict[Key, Any]) -> None:
    if str(extra.get(("optimizer", "type"), "adam")).lower() not in ("adam", "adamw"):
        params = config["optimizer"]["params"]
        config["optimizer"]["params"] = {name: params[name] for name in ("lr", "weight_decay")}
        config["zero_allow_untested_optimizer"] = True
    for key, value in extra.items():
        if key[0] == "zero_optimization":  # DeepSpeed takes these under either name, but not under both
            name = str(key[-1]).replace("gather_fp16", "gather_16bit").removeprefix("stage3_")
            config["zero_optimization"].pop(f"stage3_{name}", None)
        put(config, key, value)
