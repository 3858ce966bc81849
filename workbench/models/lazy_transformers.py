"""Imports transformers without torch, for commands that need only its tokenizers.

transformers imports torch whenever it is installed, which takes seconds and hundreds of MiB.
"""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_may_need_torch = True


def forgo_torch() -> None:
    """Promise that this process will load no model, so that `import_transformers` may hide torch.

    It cannot be undone, since transformers checks only once whether torch is installed.
    """
    global _may_need_torch
    _may_need_torch = False


def import_transformers() -> Any:
    """Import and return transformers. After `forgo_torch`, it is made to believe that torch is missing."""
    is_too_late = "torch" in sys.modules or "transformers" in sys.modules
    if not _may_need_torch and not is_too_late:
        # A None in sys.modules makes the import system report that there is no such module.
        sys.modules["torch"] = None  # type: ignore[assignment]
        try:
            import transformers
        finally:
            del sys.modules["torch"]
    import transformers

    return transformers


@contextmanager
def rare_garbage_collection() -> Iterator[None]:
    """Make Python's garbage collector run rarely during the block.

    Imported modules and batches of rows survive the young collections, which then set off slow full ones.
    """
    thresholds = gc.get_threshold()
    gc.set_threshold(200_000)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
