"""Which value counts: the command line beats the stage, which beats the rest of the file."""

from __future__ import annotations

from collections.abc import Sequence
from copy import deepcopy
from typing import TYPE_CHECKING, Any

from workbench.config.document import Document, Key, put
from workbench.config.origins import forget
from workbench.config.root import FILE_NAME
from workbench.config.schema import Settings
from workbench.config.stages import check_stages, lay_over, require_stage
from workbench.errors import WorkbenchError
from workbench.findings import Place

if TYPE_CHECKING:
    from workbench.config.project import Override


def layered(
    document: Document, overrides: Sequence[Override], stage: str | None
) -> tuple[dict[str, Any], dict[Key, Place]]:
    """The values, not yet validated, and where each came from."""
    values = {} if document.values is None else deepcopy(document.values)
    if not isinstance(values, dict):
        raise WorkbenchError("not a mapping", where=FILE_NAME, fix="Write one `key: value` a line.")
    origins = {key: Place(file=FILE_NAME, line=line) for key, line in document.lines.items()}
    over_the_stage = []
    for override in overrides:
        if override.in_file:
            _apply(override, values, origins)
        elif override.key[0] == "stages":
            if len(override.key) > 2 and isinstance(values.get("stages"), dict):  # or a slip would add one
                require_stage(values["stages"], str(override.key[1]), override.flag)
            _apply(override, values, origins)
        else:
            over_the_stage.append(override)
    check_stages(values.get("stages"), origins)
    if stage is not None:
        lay_over(values, origins, stage)
    for override in over_the_stage:
        _apply(override, values, origins)
    return values, origins


def _apply(override: Override, values: dict[str, Any], origins: dict[Key, Place]) -> None:
    put(values, override.key, deepcopy(override.value))
    forget(origins, override.key)
    origins[override.key] = Place(file=override.flag)
    if override.key[0] not in Settings.model_fields:
        origins.setdefault(override.key[:1], Place(file=override.flag))
