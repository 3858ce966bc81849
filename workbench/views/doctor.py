"""The doctor's report: the evidence first, and the verdict last, where the prompt leaves it in sight."""

from collections.abc import Iterable, Iterator
from itertools import groupby

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from workbench.doctor.report import TORCH, AttentionProbe, DoctorReport, ModuleFigures, power
from workbench.findings import Finding
from workbench.tensors.rows import group_name
from workbench.views.tensors.names import shorten
from workbench.views.text import LEVEL_STYLES, compact, counted, literal, number, size_text

_FIGURES_WIDTH = 50
_SIDES = {"right": "right", "left": "left", "all": "empty"}
_RESULTS = {"nan": "NaN", "fill overflows": "fill", "rejected": "rejected"}


def _table(*names: str, figures: Iterable[str] = ()) -> Table:
    table = Table(box=None, pad_edge=False, header_style="dim")
    for name in names:
        table.add_column(name, overflow="fold")
    for name in figures:
        table.add_column(name, justify="right", no_wrap=True)
    return table


def _share(value: float | None) -> Text:
    if value is None:
        return Text("-", "dim")
    if not value < float("inf"):
        return Text("NaN", "bold red")
    text = ">999%" if value >= 9.995 else f"{value:.0%}" if value >= 0.0995 or not value else f"{value:.1%}"
    return Text("<0.1%" if text == "0.0%" else text, "yellow" if value >= 0.5 else "")


def _headroom(value: float | None) -> Text:
    if value is None:
        return Text("-", "dim")
    text = compact(float(f"{value:.2g}")) if 0.01 <= value < 1e9 else number(value, 1)
    return Text(f"{text}×", "bold red" if value < 1 else "yellow" if value < 4 else "")


def _about(report: DoctorReport) -> Table:
    machine, batches = report.machine, f"{report.batches} batch{'es' * (report.batches != 1)}"
    devices = [f"{len(list(same))} × {name}".removeprefix("1 × ") for name, same in groupby(machine.devices)]
    python, *libraries = (f"{name} {version}" for name, version in machine.versions.items())
    compilers = [f"{name} {'found' if path else 'missing'}" for name, path in machine.compilers.items()]
    lines = {
        "model": report.model,
        "data": f"{report.data} · {report.objective} · {batches}, {counted(report.tokens, 'token')}",
        "machine": f"{', '.join(devices)} · native: {', '.join(machine.native_dtypes)}",
        "room": f"{size_text(machine.memory_bytes)} memory · {size_text(machine.disk_free_bytes)} free disk",
        "versions": " · ".join(libraries),
        "tools": " · ".join([python, *compilers]),
    }
    table = Table.grid(padding=(0, 2))
    table.add_column(style="dim", no_wrap=True)
    table.add_column(overflow="fold")
    for name, line in lines.items():
        table.add_row(name, literal(line))
    return table


def _modules(report: DoctorReport, every: bool, width: int) -> Table:
    groups: dict[str, list[str]] = {}
    for name in report.dtypes["fp32"].modules:
        groups.setdefault(name if every else group_name(name), []).append(name)

    def worst(dtype: str, members: list[str], figure: str) -> float | None:
        values = (
            getattr(report.dtypes[dtype].modules.get(name, ModuleFigures()), figure) for name in members
        )
        known = [value for value in values if value is not None]
        is_nan = any(value != value for value in known)
        return float("nan") if is_nan else (min if figure == "headroom" else max)(known, default=None)

    columns = [(dtype, figure) for dtype in ("bf16", "fp16") for figure in ("output_error", "gradient_error")]
    headings = [f"{dtype}\n{part}" for dtype in ("bf16", "fp16") for part in ("output", "grad")]
    table = _table("\nmodule", figures=[*headings, "fp16\nheadroom", "fp16\nunderflow"])
    bad = {verdict.first_bad_module for verdict in report.dtypes.values()}
    names = shorten(list(groups), max(width - _FIGURES_WIDTH - 1, 16))
    for name, members in zip(names, groups.values(), strict=True):
        table.add_row(
            literal(name, "bold red" if bad & set(members) else ""),
            *(_share(worst(dtype, members, figure)) for dtype, figure in columns),
            _headroom(worst("fp16", members, "headroom")),
            _share(worst("fp16", members, "underflow")),
        )
    return table


def _outcome(probes: list[AttentionProbe]) -> Text:
    if not (failed := [probe for probe in probes if probe.result != "ok"]):
        return Text("ok", "green") if len(probes) == len(_SIDES) else Text("-", "dim")
    sides = "" if len(failed) == len(_SIDES) else ": " + ", ".join(_SIDES[probe.padding] for probe in failed)
    return Text(_RESULTS[failed[0].result] + sides, "dim" if failed[0].implementation == TORCH else "yellow")


def _attention(report: DoctorReport) -> Table:
    table, previous = _table("", "mask", *report.dtypes), None
    for name, mask in dict.fromkeys((probe.implementation, probe.mask) for probe in report.attention):
        probes = [probe for probe in report.attention if (probe.implementation, probe.mask) == (name, mask)]
        cells = (_outcome([probe for probe in probes if probe.dtype == dtype]) for dtype in report.dtypes)
        table.add_row("" if name == previous else "torch" if name == TORCH else name, mask, *cells)
        previous = name
    return table


def _verdicts(report: DoctorReport) -> Table:
    table = _table("", "verdict", figures=["loss", "grad error", "headroom", "underflow", "scale"])
    for dtype, verdict in report.dtypes.items():
        word = Text("✓ safe", "green") if verdict.safe else Text("✗ unsafe", "bold red")
        if verdict.safe and verdict.problem:
            word.append(f", but {verdict.problem}", "yellow")
        table.add_row(
            Text(dtype, "bold"),
            word,
            number(verdict.loss),
            _share(verdict.gradient_error),
            _headroom(verdict.headroom),
            _share(verdict.underflow),
            power(verdict.loss_scale) if verdict.loss_scale else Text("-", "dim"),
        )
    return table


def _heading(title: str, remark: str) -> Text:
    return Text.assemble("\n", (title, "bold"), (f"  {remark}", "dim"))


def _findings(findings: list[Finding]) -> Table:
    table = Table.grid(padding=(0, 1))
    table.add_column(justify="right", no_wrap=True)
    table.add_column(overflow="fold")
    for finding in findings:
        said = Text.assemble(literal(f"{finding.place}: ", "bold"), literal(finding.message))
        table.add_row(Text(f"{finding.level}:", LEVEL_STYLES[finding.level]), said)
        if finding.fix:
            table.add_row(Text("fix:", "bold green"), literal(finding.fix))
    return table


def parts(report: DoctorReport, every_module: bool, width: int) -> Iterator[RenderableType]:
    yield _about(report)
    yield _heading(
        "Modules", "errors against fp32" + ("" if every_module else "; * is the worst of the layers")
    )
    yield _modules(report, every_module, width)
    yield _heading("Attention", "rows padded right, left, and empty; fill: the mask's fill overflows")
    yield _attention(report)
    yield _heading("Dtypes", "")
    yield _verdicts(report)
    if report.findings:
        yield Text()
        yield _findings(report.findings)
    yield literal(f"\n{report.recommendation}", "bold")
