"""A terminal workbench for training language models on DeepSpeed."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from workbench.integrations.callback import WorkbenchCallback
    from workbench.integrations.recorder import Recorder
    from workbench.views.tensors.overview import parameter_overview

__all__ = ["Recorder", "WorkbenchCallback", "parameter_overview"]

# Imported on first use: every command pays for what this file imports.
_HOMES = {
    "Recorder": "workbench.integrations.recorder",
    "WorkbenchCallback": "workbench.integrations.callback",
    "parameter_overview": "workbench.views.tensors.overview",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'workbench' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
