"""Converts between Arrow's columns and plain values."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from crossdock._tables.answers import as_text

BATCH_ROWS = 8192


def parquet_batches(path: Path) -> Iterator[pa.RecordBatch]:
    """A Parquet file's batches, read page by page so that a huge row group fits."""
    with pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
        yield from file.iter_batches(BATCH_ROWS, use_threads=False)


def slices(batch: pa.RecordBatch, rows: Iterable[int]) -> Iterator[pa.RecordBatch]:
    """The given rows, which must ascend, as slices.

    Arrow's `take` and `filter` do not support string views, which is how Polars holds text.
    """
    for _, run in groupby(enumerate(rows), lambda pair: pair[1] - pair[0]):
        numbers = [row for _, row in run]
        yield batch.slice(numbers[0], len(numbers))


def column_of(values: list[Any], kind: pa.DataType | None = None) -> pa.Array:
    """An Arrow column of the values. It is text if no one type holds them all exactly."""
    # Arrow would take true for 1, a number for a date, and a date and time for its date.
    types = {type(value) for value in values if value is not None}
    if (len(types) < 2 or types == {int, float}) and kind != pa.string():
        try:
            return pa.array(values, kind)
        except (pa.ArrowException, OverflowError, TypeError):
            pass
    return pa.array(map(as_text, values), pa.string())


def plain_values(column: pa.Array) -> list[Any]:
    """A column as Python values. Times become ISO text, since Python's lack nanoseconds."""
    if pa.types.is_timestamp(column.type) or pa.types.is_time(column.type):
        column = pc.replace_substring(column.cast(pa.string()), " ", "T")
        column = pc.replace_substring_regex(column, r"\.0+($|[Z+-])", r"\1")
    elif pa.types.is_duration(column.type):
        column = column.cast(pa.string())
    values: list[Any] = column.to_pylist()
    if pa.types.is_floating(column.type):
        # One fraction, or in pandas one missing value, makes a whole column floating-point.
        return [
            int(v) if v is not None and v.is_integer() and abs(v) <= 2**53 else v for v in values
        ]
    return values
