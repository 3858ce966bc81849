"""A terminal workbench for training language models on DeepSpeed.

The names in `__all__` are the public Python interface. Everything else is reached through the `wb` command.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from workbench.integrations.callback import WorkbenchCallback
    from workbench.integrations.recorder import Recorder
    from workbench.views.tensors.overview import parameter_overview

__all__ = ["Recorder", "WorkbenchCallback", "parameter_overview"]

# The module of each public name. It is imported on first use, since every command imports this file.
_MODULES = {
    "Recorder": "workbench.integrations.recorder",
    "WorkbenchCallback": "workbench.integrations.callback",
    "parameter_overview": "workbench.views.tensors.overview",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'workbench' has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
