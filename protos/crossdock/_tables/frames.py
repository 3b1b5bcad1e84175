"""What a stored table keeps of a data frame, so that results line up with the frame's rows."""

import json
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from heapq import merge
from typing import Any

import pyarrow as pa

EMPTY_ROWS = b"crossdock.empty_rows"
"""The Parquet metadata that lists the stored rows for which the job has no line."""
UNNAMED_INDEX = "__index_level_"


def index_notes(schema: pa.Schema) -> dict[bytes, str]:
    """The part of pandas's metadata that restores the index, and leaves other columns alone."""
    if not (notes := schema.pandas_metadata):
        return {}
    index = [
        each for each in notes["index_columns"] if isinstance(each, dict) or each in schema.names
    ]
    columns = [each for each in notes["columns"] if each.get("field_name") in index]
    return {b"pandas": json.dumps({"index_columns": index, "columns": columns})}


def range_index(schema: pa.Schema) -> dict[str, Any] | None:
    """A RangeIndex, which pandas stores as a start and a step and not as a column."""
    index = (schema.pandas_metadata or {}).get("index_columns")
    return index[0] if index and isinstance(index[0], dict) else None


def with_index_column(schema: pa.Schema, name: str | None) -> pa.Schema:
    """The schema with a last column that pandas takes for the index."""
    field = f"{UNNAMED_INDEX}0__"
    column = {"name": name, "field_name": field, "pandas_type": "int64", "numpy_type": "int64"}
    notes = {"index_columns": [field], "columns": [column | {"metadata": None}]}
    return schema.append(pa.field(field, pa.int64())).with_metadata({"pandas": json.dumps(notes)})


def among_empty_rows(
    lines: Iterable[tuple[int, str]], empty_rows: list[int], show_empty: bool
) -> Iterator[tuple[int, str]]:
    """Renumbers results from the job's lines to the table's rows. An empty row's result is ""."""
    lines_before = [row - count for count, row in enumerate(empty_rows)]
    rows = ((number + bisect_right(lines_before, number), line) for number, line in lines)
    return merge(rows, ((row, "") for row in empty_rows if show_empty))
