"""Rows from Parquet files and Hugging Face data sets."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from workbench.data.rows import MAX_NESTING, MAX_ROW_CHARACTERS, BadRow, Row, too_deep, too_large
from workbench.data.sources import DataFile
from workbench.errors import WorkbenchError

BATCH_ROWS = 64


def read_parquet(file: DataFile, short_floats: bool) -> Iterator[Row]:
    import pyarrow
    from pyarrow import parquet

    try:
        with parquet.ParquetFile(file.path, buffer_size=1 << 20, pre_buffer=False) as table:
            yield from read_batches(
                file.name, table.iter_batches(BATCH_ROWS, use_threads=False), short_floats
            )
    except (pyarrow.ArrowException, OSError, OverflowError, ValueError) as error:
        fix = "Copy the file again. If it came from git, run: git lfs pull"
        raise WorkbenchError(f"not a readable Parquet file: {error}", where=file.name, fix=fix) from None


def read_batches(name: str, batches: Iterable[Any], short_floats: bool) -> Iterator[Row]:
    """A row's `line` is its number."""
    line = 0
    for batch in batches:
        if twice := [column for column, count in Counter(batch.column_names).items() if count > 1]:
            raise WorkbenchError(f"two columns are named {twice[0]!r}", where=name, fix="Rename one of them.")
        size = batch.nbytes // max(len(batch), 1)
        for fields in (_widened(batch) if short_floats else batch).to_pylist():
            line += 1
            try:
                yield Row(name, line, {key: _tidy(value, 2) for key, value in fields.items()}, size)
            except BadRow as fault:
                yield Row(name, line, fault)


def _widened(batch: Any) -> Any:
    """Through its shortest digits, or a float32 0.1 would be read as 0.10000000149011612."""
    for index, column in enumerate(batch.columns):
        if column.type.equals("float32"):
            batch = batch.set_column(index, batch.column_names[index], column.cast("string").cast("float64"))
    return batch


def _tidy(value: Any, depth: int) -> Any:
    """Without the nulls that Arrow adds to a struct for each key that only other rows have."""
    if isinstance(value, str) and len(value) > MAX_ROW_CHARACTERS:
        raise too_large()
    if not isinstance(value, dict | list):
        return None if value != value else value
    if depth > MAX_NESTING:
        raise too_deep()
    if isinstance(value, list):
        return [_tidy(item, depth + 1) for item in value]
    return {key: _tidy(item, depth + 1) for key, item in value.items() if item is not None}
