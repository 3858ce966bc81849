"""Build DeepSpeed's JSON from three layers: wb's built-in template, the project's own, and its overrides."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from typing import Any

from workbench.config.document import Key, dotted, put
from workbench.config.project import Project
from workbench.ds import templating
from workbench.ds.additions import Additions, additions_of, entries, key_in_json, leaves
from workbench.ds.lint.check import check
from workbench.ds.lint.parsed_config import AUTO, ParsedConfig
from workbench.ds.lint.rules import SAVES_NO_WEIGHTS
from workbench.ds.ownership import conflict, owned_keys
from workbench.ds.plan import Plan
from workbench.dtypes import DTYPES, canonical
from workbench.errors import WorkbenchError
from workbench.findings import Finding, Place

HiddenSize = Callable[[], int | None] | None
"""Returns the model's hidden size. It is called only when needed, since it may fetch the model's config."""

AUTO_FROM_HIDDEN_SIZE: dict[str, Callable[[int], int]] = {
    "zero_optimization.reduce_bucket_size": lambda size: size * size,
    "zero_optimization.stage3_prefetch_bucket_size": lambda size: 9 * size * size // 10,
    "zero_optimization.stage3_param_persistence_threshold": lambda size: 10 * size,
}
"""The keys at which Hugging Face computes "auto" from the model's hidden size, each with its formula."""

CONFLICT = "deepspeed-conflict"
"""The code of a finding on a value that contradicts wb.yaml, or what wb's training loop needs."""


def render(
    project: Project,
    plan: Plan,
    role: str = "train",
    steps: int | None = None,
    hidden_size: HiddenSize = None,
    trained_with: dict[str, Any] | None = None,
) -> tuple[dict[str, Any], list[Finding]]:
    """Return DeepSpeed's JSON with its warnings and notes. Raise a `WorkbenchError` if it has any error.

    `role` is the value of `wb config render --role`: `train` for a model that is trained, or `eval` for a
    frozen model, whose JSON comes from the built-in template alone.

    `steps` and `hidden_size` are as for `assemble`. `trained_with` is the JSON of the run that is being
    resumed. An error that this JSON had too becomes a warning, or the run could never be resumed.
    """
    if role != "train":
        return templating.built_in(role, _variables(project, plan, role)), []
    config, findings = assemble(project, plan, steps, hidden_size)
    if trained_with:
        findings = [_excuse_if_unchanged(finding, config, trained_with) for finding in findings]
    errors = [finding for finding in findings if finding.level == "error"]
    if errors:
        raise _error_for(errors)
    return config, findings


def assemble(
    project: Project, plan: Plan, steps: int | None = None, hidden_size: HiddenSize = None
) -> tuple[dict[str, Any], list[Finding]]:
    """Return the JSON for training with all its findings, errors included, each at the line that caused it.

    `steps` is the run's length, once the data has given it; a scheduler in the project's layers is checked
    against it. Without `hidden_size`, an "auto" that depends on the model keeps the built-in value.
    """
    variables = _variables(project, plan, "train")
    config = templating.built_in("train", variables)
    additions = additions_of(project, variables)
    triage = _triage(additions, config, project, plan, steps, hidden_size)
    _merge(config, triage.accepted)
    findings = [
        *triage.findings,
        *_lint(config, additions, plan.world_size),
        *_typos_in(triage.left_out, config, additions),
    ]
    return config, findings


def _variables(project: Project, plan: Plan, role: str) -> dict[str, Any]:
    """Return the variables that the built-in templates and the project's own can use."""
    train = project.settings.train
    offload = project.settings.deepspeed.offload
    zero_stage = plan.zero_stage
    if role != "train" and zero_stage != 3:
        zero_stage = 0  # an engine with no optimizer has nothing to shard but its weights
    return {
        "role": role,
        "dtype": plan.dtype,
        "zero_stage": zero_stage,
        "offload_optimizer": offload != "none",
        "offload_parameters": offload == "all",
        "pin_memory": plan.device == "cuda",
        "live_parameters": plan.live_parameters,
        "world_size": plan.world_size,
        "micro_batch_size": plan.micro_batch_size,
        "gradient_accumulation_steps": plan.accumulation_steps,
        # DeepSpeed insists on this product. If it exceeds train.batch_size, some micro-batches are not full.
        "train_batch_size": plan.micro_batch_size * plan.accumulation_steps * plan.world_size,
        "lr": train.lr,
        "optimizer": train.optimizer,
        "betas": train.betas,
        "weight_decay": train.weight_decay,
        "max_grad_norm": train.max_grad_norm,
    }


@dataclass
class _Triage:
    """A project's additions, sorted by what becomes of them."""

    accepted: dict[Key, Any] = field(default_factory=dict)
    """The values that go into the JSON."""
    left_out: dict[Key, Any] = field(default_factory=dict)
    """The values that this run has no use for: "auto", a scheduler, and the sections of other dtypes."""
    findings: list[Finding] = field(default_factory=list)


def _triage(
    additions: Additions,
    built_in: dict[str, Any],
    project: Project,
    plan: Plan,
    steps: int | None,
    hidden_size: HiddenSize,
) -> _Triage:
    """Decide for each addition whether it is accepted, left out or an error."""
    owned = owned_keys(project, plan, steps or project.settings.train.steps)
    built_in_values = dict(leaves(built_in))
    built_in_sections = {key[:length] for key in built_in_values for length in range(1, len(key))}
    unused_sections = {"scheduler", *DTYPES} - {plan.dtype}
    triage = _Triage()
    for key, written, place in additions.values:
        is_auto = str(written).strip().lower() == AUTO
        value = _auto_value(key, hidden_size) if is_auto else written
        owned_key = owned.get(dotted(key))
        is_dtype_section = len(key) == 1 and canonical(str(key[0])) in DTYPES
        if is_auto and value is None:
            triage.left_out[key] = AUTO
        elif key in built_in_values and value == built_in_values[key]:
            triage.accepted[key] = value  # an override can restore what the project's template changed
        elif key in built_in_sections or is_dtype_section:
            triage.findings.append(Finding.at("error", place, "should be a mapping"))
        elif problem := conflict(dotted(key), value, project, owned_key):
            fix = 'Keep each value in wb.yaml alone: on DeepSpeed\'s side, remove it or write "auto".'
            triage.findings.append(Finding.at("error", place, problem, fix, code=CONFLICT))
        elif owned_key:
            pass  # it agrees with wb.yaml, and so adds nothing
        elif key[0] in unused_sections:
            triage.left_out[key] = value
        else:
            triage.accepted[key] = value
        if key == ("optimizer", "type") and key in triage.accepted:
            triage.findings += _on_optimizer(str(value), place, project, plan)
        if key == ("scheduler", "type"):
            message = "left out: the learning rate follows train.schedule and train.warmup"
            triage.findings.append(Finding.at("note", place, message))
    return triage


def _on_optimizer(name: str, place: Place, project: Project, plan: Plan) -> list[Finding]:
    """Refuse one of DeepSpeed's own optimizers if it cannot be built here, and warn of its Muon."""
    kind = name.lower()
    if kind == "muon":
        message = "DeepSpeed's Muon clips its update instead of the gradient, and reports that as grad_norm"
        return [Finding.at("warning", place, message, "Remove it, and set train.optimizer to muon.")]
    fix = "Remove it, and choose one with train.optimizer."
    # Under an offload DeepSpeed has another Lion, which runs on the host.
    is_cuda_kernel = kind == "lamb" or (kind == "lion" and project.settings.deepspeed.offload == "none")
    if is_cuda_kernel and plan.device == "cpu":
        return [Finding.at("error", place, f"DeepSpeed's {name} needs a GPU, and this run has none", fix)]
    if kind in ("muadam", "muadamw", "musgd") and not find_spec("mup"):
        return [Finding.at("error", place, f"{name} needs the package mup, which is not installed", fix)]
    return []


def _auto_value(key: Key, hidden_size: HiddenSize) -> int | None:
    """Return what Hugging Face computes for "auto" at this key, or None if the built-in value stands."""
    formula = AUTO_FROM_HIDDEN_SIZE.get(dotted(key))
    if formula is None or hidden_size is None:
        return None
    size = hidden_size()
    return formula(size) if size else None


def _merge(config: dict[str, Any], accepted: dict[Key, Any]) -> None:
    """Lay the accepted values over the built-in `config`, in place."""
    optimizer = str(accepted.get(("optimizer", "type"), "adam")).lower()
    if optimizer not in ("adam", "adamw"):
        # The other built-in arguments are Adam's, and another optimizer would refuse them.
        params = config["optimizer"]["params"]
        config["optimizer"]["params"] = {name: params[name] for name in ("lr", "weight_decay")}
        config["zero_allow_untested_optimizer"] = True
    for key, value in accepted.items():
        if key[0] == "zero_optimization":
            # DeepSpeed takes a ZeRO-3 key with or without `stage3_`, but refuses both at once.
            name = str(key[-1]).replace("gather_fp16", "gather_16bit").removeprefix("stage3_")
            config["zero_optimization"].pop(f"stage3_{name}", None)
        put(config, key, value)


def _lint(config: dict[str, Any], additions: Additions, world_size: int) -> list[Finding]:
    """Check the merged JSON. Keep every error, and the warnings and notes on keys that the project set.

    The other warnings and notes are about built-in values, whose drawbacks wb's training loop makes up for.
    That loop also gathers ZeRO-3's weights itself, so the warning that no weights would be saved is dropped.
    """
    findings = []
    for finding in check(config, world_size).findings:
        placed = additions.placed(finding)
        if finding.level == "error":
            findings.append(placed or finding)
        elif placed and finding.code != SAVES_NO_WEIGHTS:
            findings.append(placed)
    return findings


def _typos_in(left_out: dict[Key, Any], config: dict[str, Any], additions: Additions) -> list[Finding]:
    """Check the keys that DeepSpeed never sees, since a typo in one hides a value that was meant to count."""
    tree: dict[str, Any] = {}
    for key, value in left_out.items():
        if key[0] != "scheduler":
            put(tree, key, value)
    already_checked = {dotted(key) for key, _ in entries(config)}
    findings = []
    for finding in ParsedConfig(tree).findings:
        placed = additions.placed(finding)
        if placed and finding.level == "error" and finding.where not in already_checked:
            findings.append(placed)
    return findings


def _excuse_if_unchanged(finding: Finding, config: dict[str, Any], trained_with: dict[str, Any]) -> Finding:
    """Turn an error into a warning if the resumed run was trained with the same value at its key."""
    # A value that conflicts with wb.yaml is kept out of `config`, which would therefore look unchanged.
    if finding.level != "error" or finding.code == CONFLICT:
        return finding
    key = key_in_json(finding)
    if _value_at(config, key) == _value_at(trained_with, key):
        return replace(finding, level="warning")
    return finding


def _value_at(config: dict[str, Any], dotted_key: str) -> Any:
    return {dotted(key): value for key, value in entries(config)}.get(dotted_key)


def _error_for(errors: list[Finding]) -> WorkbenchError:
    """Make one exception that reports all of `errors`."""
    if len(errors) == 1:
        return WorkbenchError.of(errors[0])
    lines = [f"{len(errors)} of DeepSpeed's settings are wrong"]
    lines += [f"{error.place}: {error.message}" for error in errors]
    distinct_fixes = dict.fromkeys(error.fix for error in errors if error.fix)
    return WorkbenchError("\n  ".join(lines), fix=" ".join(distinct_fixes), findings=errors)
