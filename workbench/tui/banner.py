"""The top of the dashboard: which run, how it is doing, and when it will end."""

from rich.console import Group, RenderableType
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text
from textual.widgets import Static

from workbench.runs.reader import RunReader
from workbench.tui import palette
from workbench.views import runs
from workbench.views.text import compact, duration, literal, number


def _title(reader: RunReader) -> Table:
    stopping = reader.is_live and reader.attempt.request("stop").exists()
    table = Table.grid(expand=True, padding=(0, 2))
    table.add_column(no_wrap=True)
    table.add_column(ratio=1, no_wrap=True, style="dim")
    table.add_column(no_wrap=True)
    table.add_row(
        Text.assemble(
            literal(reader.run.name, "bold"), "  ", runs.status("stopping" if stopping else reader.status)
        ),
        literal(reader.job.settings["model"].rstrip("/").rpartition("/")[2]),
        literal(runs.setup(reader.job.plan)),
    )
    return table


def _progress(reader: RunReader) -> Table:
    text = Text(f"step {reader.step:,}/{reader.job.steps:,}")
    if skipped := reader.skipped:
        text.append(f" · {skipped:,} skipped", palette.BAD)
    if reader.seconds_left is not None:
        text.append(f" · {duration(reader.seconds_left)} left")
    elif reader.status == "starting":
        text.append(" · loading the model")
    table = Table.grid(expand=True, padding=(0, 2))
    table.add_column(ratio=1)
    table.add_column(no_wrap=True)
    table.add_row(
        ProgressBar(
            reader.job.steps, reader.step, complete_style=palette.TRAIN, finished_style=palette.GRADIENT
        ),
        text,
    )
    return table


def _vitals(reader: RunReader) -> Table:
    speed, scale = reader.tokens_per_second, reader.last("loss_scale")
    vitals = [
        ("loss", number(reader.last("loss")), palette.TRAIN),
        ("eval loss", number(reader.last("eval_loss")), palette.EVAL),
        ("learning rate", number(reader.last("lr"), 3), palette.RATE),
        ("grad norm", number(reader.last("grad_norm"), 3), palette.GRADIENT),
        *([("loss scale", f"{scale:g}", palette.SCALE)] if scale else []),
        ("tokens/s", compact(speed) if speed else "-", palette.SPEED),
    ]
    table = Table(box=None, expand=True, pad_edge=False, header_style="dim")
    for heading, _, _ in vitals:
        table.add_column(heading, no_wrap=True)
    table.add_row(*(Text(value, f"bold {colour}") for _, value, colour in vitals))
    return table


class Banner(Static):
    DEFAULT_CSS = "Banner { height: auto; max-height: 50%; padding: 0 1; background: $surface; }"

    def show(self, reader: RunReader) -> None:
        parts: list[RenderableType] = [_title(reader), _progress(reader), _vitals(reader)]
        if reader.outcome.explanation:
            parts.append(literal(reader.outcome.explanation, f"bold {palette.BAD}"))
        self.update(Group(*parts))
