"""The page of keys. It is made from the bindings' own tooltips, so it cannot fall out of date."""

from collections.abc import Iterable, Mapping

from rich.columns import Columns
from rich.table import Table
from textual.binding import Binding, BindingType

from workbench.tui.chart_pane import ChartPane
from workbench.tui.evals import EvalsPane
from workbench.tui.held_out_table import HeldOutTable
from workbench.tui.keybar import key_label
from workbench.tui.layers import LayersPane
from workbench.tui.log import LogPane
from workbench.tui.pane import SEARCH, Pane
from workbench.tui.parameters import ParametersPane
from workbench.tui.run_list import RunListPane, RunTable
from workbench.tui.run_screen import NAVIGATION_KEYS, VIEWS
from workbench.tui.samples import SamplesPane
from workbench.tui.settings import SettingsPane
from workbench.tui.steering import STEERING_KEYS
from workbench.tui.step_rows import StepRowsScreen
from workbench.views.palette import Palette

KEY_WIDTH = 9
TOOLTIP_WIDTH = 54

_SECTIONS: dict[type, tuple[str, list[BindingType]]] = {
    ChartPane: ("Overview and curves", ChartPane.BINDINGS),
    StepRowsScreen: ("A step's rows", StepRowsScreen.BINDINGS),
    ParametersPane: ("Parameters", [*ParametersPane.BINDINGS, SEARCH]),
    LayersPane: ("Layers", LayersPane.BINDINGS),
    SamplesPane: ("Samples", SamplesPane.BINDINGS),
    LogPane: ("Log", [*LogPane.BINDINGS, SEARCH]),
    SettingsPane: ("Settings", [*SettingsPane.BINDINGS, SEARCH]),
    EvalsPane: ("Evals", [*EvalsPane.BINDINGS, *HeldOutTable.BINDINGS, SEARCH]),
    RunListPane: ("The list of runs", [*RunTable.BINDINGS, *RunListPane.BINDINGS, SEARCH]),
}


def help_sections(open_pane: type[Pane], app_keys: Iterable[BindingType]) -> dict[str, list[BindingType]]:
    """Group the keys under titles: first those of the open pane, then the general ones, then the rest."""
    sections = {}
    for pane, (title, keys) in _SECTIONS.items():
        if issubclass(open_pane, pane):
            sections[title] = keys
    digits = Binding(f"1-{len(VIEWS)}", "", tooltip="Choose a view")  # one line for all of their bindings
    sections["Everywhere"] = [digits, *NAVIGATION_KEYS, *app_keys]
    sections["A live run"] = [*STEERING_KEYS]
    for title, keys in _SECTIONS.values():
        sections.setdefault(title, keys)
    return sections


def help_page(sections: Mapping[str, Iterable[BindingType]], palette: Palette) -> Columns:
    """Lay out a table for each section, side by side where there is room. A key needs a tooltip to appear."""
    tables = []
    for title, bindings in sections.items():
        # The blank caption keeps the tables apart.
        table = Table(box=None, pad_edge=False, header_style=f"bold {palette.blue}", caption=" ")
        table.add_column(justify="right", width=KEY_WIDTH, style=f"bold {palette.orange}")
        table.add_column(title, width=TOOLTIP_WIDTH)
        for binding in bindings:
            if isinstance(binding, Binding) and binding.tooltip:
                table.add_row(key_label(binding), binding.tooltip)
        tables.append(table)
    return Columns(tables)
