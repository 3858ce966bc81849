"""Changes one key of wb.yaml in place, for `wb config set`."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from workbench.config.document import Document, dotted
from workbench.config.layers import LayeredValues
from workbench.config.project import Override, Project, build, build_stages, read_document
from workbench.config.root import FILE_NAME
from workbench.config.schema import within_stage
from workbench.errors import WorkbenchError
from workbench.files import write_text
from workbench.findings import Finding


def set_value(root: Path, change: Override, check: Callable[[Project], object]) -> WorkbenchError | None:
    """Write `change` to wb.yaml, or raise the error that it would cause.

    `check` is called with each stage under `stages:`, or with the project if it has no stages, and raises to
    refuse the settings. If the file has an error that the change did not cause, the change is written and
    the error is returned. Otherwise a file with two errors could not be mended one key at a time.
    """
    document = read_document(root)
    LayeredValues(document)  # raises if the file is not a mapping, since setting a key would replace it all

    def error_with(*changes: Override) -> WorkbenchError | None:
        try:
            stages = build_stages(root, document, changes)
            for project in stages.values() or [build(root, document, changes)]:
                check(project)
        except WorkbenchError as error:
            return error
        return None

    error = error_with(replace(change, in_file=True))
    if error and _is_caused_by(change, after=error, before=error_with()):
        raise error
    text = document.with_value(change.key, change.value_from(root))
    Document(text, FILE_NAME)  # raises if the text cannot be read back, so that it is never written
    write_text(root / FILE_NAME, text)
    return error


def _is_caused_by(change: Override, after: WorkbenchError, before: WorkbenchError | None) -> bool:
    """Decide whether the change is to blame for an error, given the error that the file had without it."""
    if before is None or any(finding.file == change.flag for finding in after.findings):
        return True
    if any(_is_about(change, finding) for finding in before.findings):
        # The change mends an error. Checking stopped at that one, so others may come to light only now.
        return False
    # A new finding at another key is a conflict between that key and the new value.
    return not set(after.findings) <= set(before.findings)


def _is_about(change: Override, finding: Finding) -> bool:
    """Return whether the finding is at the changed key or inside it."""
    # A finding about `stages.NAME.train.lr` has the key `train.lr`, so both forms are tried.
    keys = (dotted(change.key), dotted(within_stage(change.key)))
    return any(finding.where == key or finding.where.startswith(f"{key}.") for key in keys)
