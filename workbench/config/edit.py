"""Changing one key of wb.yaml."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from workbench.config.document import Document, dotted
from workbench.config.links import with_stand_ins
from workbench.config.project import (
    FILE_NAME,
    Override,
    Project,
    build,
    build_stages,
    read_document,
)
from workbench.errors import WorkbenchError
from workbench.files import write_text


def set_value(root: Path, change: Override, check: Callable[[Project], object]) -> WorkbenchError | None:
    """Write the change if it is right. Returns what was wrong with other keys before and still is."""

    def error_with(*changes: Override) -> WorkbenchError | None:
        try:
            stages = with_stand_ins(build_stages(root, document, changes))
            for project in stages.values() or [build(root, document, changes)]:
                check(project)
        except WorkbenchError as error:
            return error
        return None

    document = read_document(root)
    error = error_with(replace(change, in_file=True))
    # Otherwise a file with two faults could not be mended one key at a time.
    if error and (f"{change.flag}: " in str(error) or dotted(change.key) in str(error) or not error_with()):
        raise error
    text = document.with_value(change.key, change.value_from(root))
    Document(text, FILE_NAME)  # what cannot be read back is not written
    write_text(root / FILE_NAME, text)
    return error
