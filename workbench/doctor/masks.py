"""What the attention probes mean. wb's masks are boolean, and it pads on the left only to sample."""

from collections.abc import Iterator

from workbench.doctor.report import TORCH, AttentionProbe
from workbench.doctor.verdict import Problem
from workbench.findings import Finding, Level

_WHAT = {"nan": "gives NaN", "fill overflows": "overflows the mask's fill", "rejected": "rejects the mask"}
_SIDES = {"right": "padded on the right", "left": "padded on the left", "all": "that is all padding"}


def _consequence(probe: AttentionProbe, in_use: str, samples_to_train: bool) -> tuple[Level, str]:
    if (probe.implementation, probe.mask) != (in_use, "boolean") or probe.padding == "all":
        return "note", "wb does not run it that way"
    if probe.padding == "right" or samples_to_train:
        return "error", "Training pads that way"
    return "warning", "Training does not pad that way, but sampling does"


def problems(probes: list[AttentionProbe], samples_to_train: bool) -> list[Problem]:
    """The worst of each implementation, for one dtype's probes."""
    own = [probe for probe in probes if probe.implementation != TORCH]
    failed = [probe for probe in own if probe.result != "ok"]
    sound = {probe.implementation for probe in own} - {
        p.implementation for p in failed if p.mask == "boolean"
    }
    choice = next((name for name in ("sdpa", "eager") if name in sound), None)
    found: dict[str, Problem] = {}
    for probe in failed:
        level, consequence = _consequence(probe, own[0].implementation, samples_to_train)
        what, detail = _WHAT[probe.result], f" ({probe.detail})" if probe.detail else ""
        message = (
            f"{probe.implementation} attention {what} in {probe.dtype}, for a row {_SIDES[probe.padding]} "
            f"when the mask is {probe.mask}{detail}. {consequence}"
        )
        fix = f"wb config set train.attention {choice}" if choice and level != "note" else ""
        problem = Problem(level, probe.module or probe.implementation, f"attention {what}", message, fix)
        found.setdefault(probe.implementation, problem)
    return list(found.values())


def torch_findings(probes: list[AttentionProbe]) -> Iterator[Finding]:
    dtypes: dict[tuple[str, str], dict[str, None]] = {}
    for probe in probes:
        if probe.implementation == TORCH and probe.result != "ok":
            dtypes.setdefault((probe.mask, _WHAT[probe.result]), {})[probe.dtype] = None
    if said := [f"{what} ({mask}) in {', '.join(names)}" for (mask, what), names in dtypes.items()]:
        yield Finding("note", TORCH, f"{'; '.join(said)}. This is for your own code, and changes no verdict")
