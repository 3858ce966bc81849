"""Reads rows from Arrow record batches, which Parquet files and Hugging Face data sets are made of."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from workbench.data.rows import MAX_NESTING, MAX_ROW_CHARACTERS, BadRow, Row, too_deep, too_large
from workbench.data.sources import DataFile
from workbench.errors import WorkbenchError

BATCH_ROWS = 64


def read_parquet(file: DataFile, short_floats: bool) -> Iterator[Row]:
    """Stream the rows of a Parquet file. `read_batches` explains `short_floats`."""
    import pyarrow
    from pyarrow import parquet

    try:
        with parquet.ParquetFile(file.path, buffer_size=1 << 20, pre_buffer=False) as table:
            batches = table.iter_batches(BATCH_ROWS, use_threads=False)
            yield from read_batches(file.name, batches, short_floats)
    except (pyarrow.ArrowException, OSError, OverflowError, ValueError) as error:
        fix = "Copy the file again. If it came from git, run: git lfs pull"
        raise WorkbenchError(f"not a readable Parquet file: {error}", where=file.name, fix=fix) from None


def read_batches(name: str, batches: Iterable[Any], short_floats: bool) -> Iterator[Row]:
    """Yield the rows of record batches. They have no lines, so a row's number stands for its line.

    With `short_floats`, a float32 0.1 is read as 0.1, and without it as 0.10000000149011612. It is true for
    every new run. It is false for a run whose `job.json` says so or lacks the key: that run was tokenized
    with the long digits, and resumes only if it gets the same tokens again.
    """
    number = 0
    for batch in batches:
        repeated = [column for column, count in Counter(batch.column_names).items() if count > 1]
        if repeated:
            message = f"two columns are named {repeated[0]!r}"
            raise WorkbenchError(message, where=name, fix="Rename one of them.")
        mean_size = batch.nbytes // max(len(batch), 1)
        if short_floats:
            batch = _with_shortest_digits(batch)
        for fields in batch.to_pylist():
            number += 1
            try:
                cleaned = {key: _cleaned(value, depth=2) for key, value in fields.items()}
            except BadRow as error:
                yield Row(name, number, error)
            else:
                yield Row(name, number, cleaned, mean_size)


def _with_shortest_digits(batch: Any) -> Any:
    """Widen float32 columns by way of text, for which Arrow writes the fewest digits that round-trip."""
    for index, column in enumerate(batch.columns):
        if column.type.equals("float32"):
            batch = batch.set_column(index, batch.column_names[index], column.cast("string").cast("float64"))
    return batch


def _cleaned(value: Any, depth: int) -> Any:
    """Return a cell as JSON would have held it, and check the limits on a row, which is at depth 1."""
    if isinstance(value, str) and len(value) > MAX_ROW_CHARACTERS:
        raise too_large()
    if not isinstance(value, dict | list):
        is_nan = value != value  # pandas writes NaN for an empty cell
        return None if is_nan else value
    if depth > MAX_NESTING:
        raise too_deep()
    if isinstance(value, list):
        return [_cleaned(item, depth + 1) for item in value]
    # Arrow gives a struct a null for each key that only other rows have.
    return {key: _cleaned(item, depth + 1) for key, item in value.items() if item is not None}
