"""Importing transformers for its tokenizers alone, which would bring torch: seconds, and 240 MiB."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_may_need_torch = True


def forgo_torch() -> None:
    """For a process that will load no model. transformers never asks a second time whether torch is there."""
    global _may_need_torch
    _may_need_torch = False


def import_transformers() -> Any:
    if not (_may_need_torch or {"torch", "transformers"} & sys.modules.keys()):
        sys.modules["torch"] = None  # type: ignore[assignment]
        try:
            import transformers
        finally:
            del sys.modules["torch"]
    import transformers

    return transformers


@contextmanager
def collecting_rarely() -> Iterator[None]:
    """Modules and batches of rows outlive Python's young collections, which then set off full ones."""
    thresholds = gc.get_threshold()
    gc.set_threshold(200_000)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
