"""Lays out the doctor's report for a terminal.

The evidence comes first and the verdict last, so that the verdict is still on screen when the command ends.
"""

import math
from collections.abc import Iterable, Iterator
from itertools import groupby

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from workbench.doctor.report import (
    TORCH_ATTENTION,
    AttentionProbe,
    DoctorReport,
    ModuleFigures,
    Verdict,
    scale_text,
)
from workbench.findings import Finding
from workbench.tensors.rows import group_name
from workbench.views.tensors.names import shorten
from workbench.views.text import LEVEL_STYLES, compact, counted, literal, number, size_text

_FIGURES_WIDTH = 50
"""The terminal columns that the table of modules needs besides the names."""
_PADDING_LABELS = {"right": "right", "left": "left", "all": "empty"}
_RESULT_LABELS = {"nan": "NaN", "fill overflows": "fill", "rejected": "rejected"}


def _table(*text_columns: str, figure_columns: Iterable[str] = ()) -> Table:
    table = Table(box=None, pad_edge=False, header_style="dim")
    for name in text_columns:
        table.add_column(name, overflow="fold")
    for name in figure_columns:
        table.add_column(name, justify="right", no_wrap=True)
    return table


def _percentage(value: float | None) -> Text:
    """Write an error or a share in at most five characters."""
    if value is None:
        return Text("-", "dim")
    if not math.isfinite(value):
        return Text("NaN", "bold red")
    if value >= 9.995:
        text = ">999%"
    elif value >= 0.0995 or value == 0:
        text = f"{value:.0%}"
    elif value >= 0.0005:
        text = f"{value:.1%}"
    else:
        text = "<0.1%"
    return Text(text, "yellow" if value >= 0.5 else "")


def _headroom(value: float | None) -> Text:
    if value is None:
        return Text("-", "dim")
    text = compact(float(f"{value:.2g}")) if 0.01 <= value < 1e9 else number(value, 1)
    style = ""
    if value < 1:
        style = "bold red"
    elif value < 4:
        style = "yellow"
    return Text(f"{text}×", style)


def _summary(report: DoctorReport) -> Table:
    """Say what was examined, and on which machine."""
    machine = report.machine
    batches = "1 batch" if report.batches == 1 else f"{report.batches} batches"
    devices = []
    for name, same in groupby(machine.devices):
        count = len(list(same))
        devices.append(name if count == 1 else f"{count} × {name}")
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


def _worst(verdict: Verdict, modules: list[str], figure: str) -> float | None:
    """Return the worst value that any of these modules has for a field of `ModuleFigures`."""
    values = [getattr(verdict.modules.get(name, ModuleFigures()), figure) for name in modules]
    known = [value for value in values if value is not None]
    if any(math.isnan(value) for value in known):
        return math.nan
    if figure == "headroom":
        return min(known, default=None)
    return max(known, default=None)


def _modules(report: DoctorReport, every_module: bool, width: int) -> Table:
    """Tabulate the modules' figures. Only fp16 has a narrow range, so only it has headroom and underflow."""
    modules_by_row: dict[str, list[str]] = {}
    for name in report.dtypes["fp32"].modules:
        modules_by_row.setdefault(name if every_module else group_name(name), []).append(name)
    headings = [
        "bf16\noutput",
        "bf16\ngrad",
        "fp16\noutput",
        "fp16\ngrad",
        "fp16\nheadroom",
        "fp16\nunderflow",
    ]
    table = _table("\nmodule", figure_columns=headings)
    bf16, fp16 = report.dtypes["bf16"], report.dtypes["fp16"]
    bad_modules = {verdict.first_bad_module for verdict in report.dtypes.values()}
    labels = shorten(list(modules_by_row), max(width - _FIGURES_WIDTH - 1, 16))
    for label, modules in zip(labels, modules_by_row.values(), strict=True):
        table.add_row(
            literal(label, "bold red" if bad_modules.intersection(modules) else ""),
            _percentage(_worst(bf16, modules, "output_error")),
            _percentage(_worst(bf16, modules, "gradient_error")),
            _percentage(_worst(fp16, modules, "output_error")),
            _percentage(_worst(fp16, modules, "gradient_error")),
            _headroom(_worst(fp16, modules, "headroom")),
            _percentage(_worst(fp16, modules, "underflow")),
        )
    return table


def _attention_cell(probes: list[AttentionProbe]) -> Text:
    """Sum up the paddings of one implementation, mask and dtype."""
    failed = [probe for probe in probes if probe.result != "ok"]
    if not failed:
        # A probe is missing where even an unpadded row is not finite.
        return Text("ok", "green") if len(probes) == len(_PADDING_LABELS) else Text("-", "dim")
    text = _RESULT_LABELS[failed[0].result]
    if len(failed) < len(_PADDING_LABELS):
        text += ": " + ", ".join(_PADDING_LABELS[probe.padding] for probe in failed)
    return Text(text, "dim" if failed[0].implementation == TORCH_ATTENTION else "yellow")


def _attention(report: DoctorReport) -> Table:
    probes_by_row: dict[tuple[str, str], list[AttentionProbe]] = {}
    for probe in report.attention:
        probes_by_row.setdefault((probe.implementation, probe.mask), []).append(probe)
    table = _table("", "mask", *report.dtypes)
    previous = None
    for (implementation, mask), probes in probes_by_row.items():
        label = "torch" if implementation == TORCH_ATTENTION else implementation
        cells = []
        for dtype in report.dtypes:
            cells.append(_attention_cell([probe for probe in probes if probe.dtype == dtype]))
        table.add_row("" if label == previous else label, mask, *cells)
        previous = label
    return table


def _verdicts(report: DoctorReport) -> Table:
    table = _table("", "verdict", figure_columns=["loss", "grad error", "headroom", "underflow", "scale"])
    for dtype, verdict in report.dtypes.items():
        conclusion = Text("✓ safe", "green") if verdict.safe else Text("✗ unsafe", "bold red")
        if verdict.safe and verdict.problem:
            conclusion.append(f", but {verdict.problem}", "yellow")
        table.add_row(
            Text(dtype, "bold"),
            conclusion,
            number(verdict.loss),
            _percentage(verdict.gradient_error),
            _headroom(verdict.headroom),
            _percentage(verdict.underflow),
            scale_text(verdict.loss_scale) if verdict.loss_scale else Text("-", "dim"),
        )
    return table


def _heading(title: str, remark: str) -> Text:
    return Text.assemble("\n", (title, "bold"), (f"  {remark}", "dim"))


def _findings(findings: list[Finding]) -> Table:
    table = Table.grid(padding=(0, 1))
    table.add_column(justify="right", no_wrap=True)
    table.add_column(overflow="fold")
    for finding in findings:
        text = Text.assemble(literal(f"{finding.place}: ", "bold"), literal(finding.message))
        table.add_row(Text(f"{finding.level}:", LEVEL_STYLES[finding.level]), text)
        if finding.fix:
            table.add_row(Text("fix:", "bold green"), literal(finding.fix))
    return table


def report_parts(report: DoctorReport, every_module: bool, width: int) -> Iterator[RenderableType]:
    """Yield the report's headings and tables, for a terminal of `width` columns.

    Repeated layers share a row, unless `every_module` is set.
    """
    yield _summary(report)
    remark = "errors against fp32"
    if not every_module:
        remark += "; * is the worst of the layers"
    yield _heading("Modules", remark)
    yield _modules(report, every_module, width)
    yield _heading("Attention", "rows padded right, left, and empty; fill: the mask's fill overflows")
    yield _attention(report)
    yield _heading("Dtypes", "")
    yield _verdicts(report)
    if report.findings:
        yield Text()
        yield _findings(report.findings)
    yield literal(f"\n{report.recommendation}", "bold")
