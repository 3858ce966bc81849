"""Shows what the check of an export found: what was compared, the gain that is kept, and the flipped rows."""

from collections.abc import Iterator, Sequence

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from workbench.inference.survival import Flip, GgufCheck, Measure, Survival
from workbench.views.scores import shortened
from workbench.views.text import counted, inline, literal, number

FLIPS_SHOWN = 3
_ENGINES = {
    "transformers": "in transformers",
    "llama.cpp": "in llama.cpp",
    "dequantized": "with its dequantised weights in transformers",
}
_WITHOUT_SHARE = {
    "within noise": "no gain beyond noise",
    "worse": "training made it worse",
    "not comparable": "unknown",
    "better": "not finite",
}
"""By the verdict on the gain, what stands in place of a share that would mean nothing."""


def gguf_lines(check: GgufCheck) -> list[str]:
    """Say what a GGUF file was found to have right, and what could not be seen."""
    same = [counted(len(check.stop_tokens), "stop token")]
    if check.texts:
        same.insert(0, f"the ids of {counted(check.texts, 'text')}")
    if check.tensors:
        same.append(counted(check.tensors, "tensor"))
    lead = "Checked in llama.cpp"
    if check.engine != "llama.cpp":
        read = "its dequantised weights and its keys" if check.engine else "its keys"
        lead = f"llama-server is not on PATH, so wb checked {read}"
    lines = [f"{lead}. As in the source: {', '.join(same)}."]
    if check.unchecked:
        lines.append(f"Not checked: {'; '.join(check.unchecked)}.")
    return lines


def _kept(measure: Measure) -> Text:
    if measure.kept is None:
        return Text(_WITHOUT_SHARE[measure.gain], "red" if measure.is_lost else "dim")
    share = f"{measure.kept:.0%}" if measure.kept >= 0 else "none: worse than the base"
    return Text(share, "red" if measure.is_lost else "green")


def _decimals(measure: Measure) -> int:
    """Return enough decimals to show two digits of a gain whose share is given."""
    if measure.kept is None or measure.base is None or measure.trained is None:
        return 4
    gain = abs(measure.trained - measure.base)
    return next((decimals for decimals in range(4, 8) if gain >= 10 ** (1 - decimals)), 8)


def _measures_table(measures: Sequence[Measure]) -> Table:
    table = Table(box=None, pad_edge=False)
    table.add_column(overflow="fold")
    for heading in ("base", "trained", "export"):
        table.add_column(heading, justify="right", no_wrap=True)
    table.add_column("gain kept")
    for measure in measures:
        means = (measure.base, measure.trained, measure.exported)
        cells = ["-" if mean is None else f"{mean:.{_decimals(measure)}f}" for mean in means]
        table.add_row(inline(f"  {measure.metric}"), *cells, _kept(measure))
    return table


def _flips(flips: Sequence[Flip]) -> Iterator[RenderableType]:
    lost = sum(flip.exported < flip.trained for flip in flips)
    heading = (
        f"{counted(len(flips), 'row')} flipped: {lost:,} for the worse, {len(flips) - lost:,} for the better."
    )
    if len(flips) > FLIPS_SHOWN:
        heading += f" Here are {FLIPS_SHOWN}; --json lists all."
    yield Text(heading)
    for flip in sorted(flips, key=lambda flip: flip.exported - flip.trained)[:FLIPS_SHOWN]:
        yield inline(
            f"  {flip.file}:{flip.line}: {flip.metric} {number(flip.trained)} → {number(flip.exported)}"
        )
        if flip.trained_completion is not None and flip.exported_completion is not None:
            texts = Table.grid(padding=(0, 2))
            texts.add_column(style="dim", no_wrap=True)
            texts.add_column(overflow="fold")
            texts.add_row("    trained", shortened(flip.trained_completion))
            texts.add_row("    export", shortened(flip.exported_completion))
            yield texts


def survival_report(survival: Survival) -> RenderableType:
    """Tabulate the base, the trained model and the export, and show some rows that flipped."""
    rows = counted(survival.held_out, "held-out row")
    if survival.rows < survival.held_out:
        rows = f"{survival.rows:,} of {rows}"
    parts: list[RenderableType] = [
        literal(f"On {rows}, {_ENGINES[survival.engine]}:"),
        _measures_table(survival.measures),
    ]
    if survival.flipped:
        return Group(*parts, *_flips(survival.flipped))
    if any(measure.metric != "loss" for measure in survival.measures):
        return Group(*parts, "No row flipped.")
    return Group(*parts, Text("With no eval.metrics, no row has a score that could flip.", "dim"))
