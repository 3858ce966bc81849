"""`workbench.parameter_overview`: the table of `wb inspect`, for tensors that are in memory."""

from typing import Any

from rich.console import Console

from workbench.tensors.arrays import read_objects
from workbench.tensors.survey import Survey, survey
from workbench.views.tensors.layout import UNLIMITED
from workbench.views.tensors.table import TensorTable


class ParameterOverview:
    """The statistics of some tensors. `print` shows the full table, and Rich fits it to the terminal."""

    def __init__(self, result: Survey) -> None:
        self._survey = result

    def as_dict(self) -> dict[str, Any]:
        """Return what `wb inspect --json` prints, except that an undefined statistic is NaN and not null."""
        return self._survey.document(self._survey.rows)

    def __rich__(self) -> TensorTable:
        return TensorTable(self._survey, self._survey.rows)

    def __repr__(self) -> str:
        console = Console(width=UNLIMITED, color_system=None, force_jupyter=False)
        with console.capture() as captured:
            console.print(self)
        return captured.get().rstrip()


def parameter_overview(x: Any) -> ParameterOverview:
    """Compute exact statistics of a torch module, a state dict, or nested dicts and lists of numpy arrays.

    >>> print(parameter_overview(model))
    """
    return ParameterOverview(survey(read_objects(x), histograms=True))
