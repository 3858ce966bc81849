"""The page of keys, made from the bindings themselves."""

from collections.abc import Iterable, Mapping

from rich.columns import Columns
from rich.table import Table
from textual.binding import Binding, BindingType

from workbench.tui.charting import Charting
from workbench.tui.keybar import key_of
from workbench.tui.layers import Layers
from workbench.tui.log import Log
from workbench.tui.pane import Pane, Searchable
from workbench.tui.parameters import Parameters
from workbench.tui.run_list import Runs
from workbench.tui.run_screen import RunScreen
from workbench.tui.run_table import RunTable
from workbench.tui.samples import SamplesPane
from workbench.tui.settings import SettingsPane
from workbench.tui.steering import KEYS
from workbench.tui.step_rows import StepRows
from workbench.views.palette import Palette

KEY_WIDTH, TEXT_WIDTH = 9, 54


def sections(shown: type[Pane], everywhere: Iterable[BindingType]) -> dict[str, list[BindingType]]:
    """The shown view's keys come first."""
    search = Searchable.BINDINGS[:1]
    views: dict[type, tuple[str, list[BindingType]]] = {
        Charting: ("Overview and curves", Charting.BINDINGS),
        StepRows: ("A step's rows", StepRows.BINDINGS),
        Parameters: ("Parameters", Parameters.BINDINGS + search),
        Layers: ("Layers", Layers.BINDINGS),
        SamplesPane: ("Samples", SamplesPane.BINDINGS),
        Log: ("Log", Log.BINDINGS + search),
        SettingsPane: ("Settings", SettingsPane.BINDINGS + search),
        Runs: ("The list of runs", RunTable.BINDINGS + Runs.BINDINGS + search),
    }
    digits = Binding("1-8", "", tooltip="Choose a view")
    of_run = [
        each
        for each in RunScreen.BINDINGS
        if isinstance(each, Binding) and not each.key.isdigit() and each not in KEYS
    ]
    general: dict[str, list[BindingType]] = {
        "Everywhere": [digits, *of_run, *everywhere],
        "A live run": [*KEYS],
    }
    first = {title: keys for kind, (title, keys) in views.items() if issubclass(shown, kind)}
    return first | general | dict(views.values())


def help_page(sections: Mapping[str, Iterable[BindingType]], palette: Palette) -> Columns:
    tables = []
    for title, bindings in sections.items():
        table = Table(box=None, pad_edge=False, header_style=f"bold {palette.blue}", caption=" ")
        table.add_column(justify="right", width=KEY_WIDTH, style=f"bold {palette.orange}")
        table.add_column(title, width=TEXT_WIDTH)
        for binding in bindings:
            if isinstance(binding, Binding) and binding.tooltip:
                table.add_row(key_of(binding), binding.tooltip)
        tables.append(table)
    return Columns(tables)
