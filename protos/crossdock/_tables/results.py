"""A job's results as a table: the input's columns, and then the answer's."""

import base64
from array import array
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import IO, Any

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from crossdock._tables import frames
from crossdock._tables.answers import Json, as_text, said_in, schema_of
from crossdock._tables.columns import BATCH_ROWS, column_of, parquet_batches, slices
from crossdock._tables.names import unique_names
from crossdock.v1.jobs_pb2 import TableHeader

_BATCH_BYTES = 2 << 20
_TYPES = {"integer": pa.int64(), "number": pa.float64(), "boolean": pa.bool_()}
_JSON_TYPES = {int: "integer", float: "number", bool: "boolean", type(None): "null"}
_IS_A = {pa.int64(): (int,), pa.float64(): (int, float), pa.bool_(): (bool,)}


class _Id(msgspec.Struct):
    id: str


def result_reader(
    header: TableHeader, table: Path, lines: IO[str], spread: bool
) -> pa.RecordBatchReader:
    """A reader of the input's rows joined with their results.

    `table` holds the rows, and `lines` holds results in the same order, perhaps not for every row.
    """
    given, rows, empty_rows = _input(header.format, table)
    asked = schema_of(msgspec.json.decode(header.body_json or "{}"))
    spreading = _spread_types(asked) if spread else {}

    def cells_of(line: str) -> Json:
        return _cells(msgspec.json.decode(line), asked) if line else {}

    own = _own_types(header, asked)
    # Columns such as `refusal` exist only if a result needs them, so the results are read twice.
    count, rare = 0 if header.rows else len(empty_rows), dict[str, pa.DataType]()
    for line in lines:
        count += 1
        if "answer" in own:
            rare |= {
                name: pa.string() for name in cells_of(line) if name not in (*own, "embeddings")
            }
    lines.seek(0)
    schema = _joined_schema(given, [*own.items(), *spreading.items(), *rare.items()])
    # pandas ignores a RangeIndex that has another length than the table.
    index = frames.range_index(given)
    if index and count != len(range(index["start"], index["stop"], index["step"])):
        schema = frames.with_index_column(schema, index["name"])
    else:
        index = None
    cursor = _Cursor(given, rows)

    def batches() -> Iterator[pa.RecordBatch]:
        numbered = frames.among_empty_rows(_numbered(header, lines), empty_rows, not header.rows)
        for results in _in_batches(numbered):
            numbers, cells = [row for row, _ in results], [cells_of(line) for _, line in results]
            columns = cursor.take(numbers)
            answers = [_decoded(row.get("answer"), Json) or {} for row in cells if spreading]
            added = [_column(cells, name, kind) for name, kind in own.items()]
            added += [_column(answers, name, kind) for name, kind in spreading.items()]
            added += [_column(cells, name, kind) for name, kind in rare.items()]
            if index:
                added.append(pa.array([index["start"] + index["step"] * n for n in numbers]))
            yield pa.record_batch([*columns, *added], schema=schema)

    return pa.RecordBatchReader.from_batches(schema, batches())


def _own_types(header: TableHeader, asked: Any) -> dict[str, pa.DataType]:
    own = {"custom_id": pa.string()}
    if set(header.routes) != {"embeddings"}:
        own["answer"] = _type_of(asked)
    if "embeddings" in header.routes:
        own["embedding"] = pa.list_(pa.float32())
        if not header.single_inputs:
            own["embeddings"] = pa.list_(own["embedding"])
    own |= {"finish_reason": pa.string(), "error": pa.string(), "prompt_tokens": pa.int64()}
    return own | {"completion_tokens": pa.int64(), "pool": pa.string()}


def _joined_schema(given: pa.Schema, added: list[tuple[str, pa.DataType]]) -> pa.Schema:
    names = unique_names([*given.names, *(name for name, _ in added)])
    types = [*given.types, *(kind for _, kind in added)]
    return pa.schema(zip(names, types, strict=True), frames.index_notes(given) or None)


def _numbered(header: TableHeader, lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    for line in lines:
        number = int(msgspec.json.decode(line, type=_Id).id[-8:], 16)
        yield header.rows[number] if header.rows else number, line


class _Cursor:
    """Takes rows by rising numbers, holding one batch at a time."""

    def __init__(self, schema: pa.Schema, batches: Iterator[pa.RecordBatch]) -> None:
        self._schema, self._batches = schema, batches
        self._batch, self._start = pa.RecordBatch.from_pylist([], schema), 0

    def take(self, numbers: list[int]) -> list[pa.Array]:
        if not self._schema.names:
            return []
        pieces: list[pa.RecordBatch] = []
        while numbers:
            end = self._start + len(self._batch)
            if here := [number - self._start for number in numbers if number < end]:
                pieces += slices(self._batch, here)
                numbers = numbers[len(here) :]
            else:
                self._batch, self._start = next(self._batches), end
        return [pa.concat_arrays(each) for each in zip(*(p.columns for p in pieces), strict=True)]


def _input(form: str, path: Path) -> tuple[pa.Schema, Iterator[pa.RecordBatch], list[int]]:
    """The input's schema and rows, and the numbers of the rows that have no line."""
    if form == "parquet":
        empty_rows = (pq.read_metadata(path).metadata or {}).get(frames.EMPTY_ROWS, b"[]")
        return pq.read_schema(path), parquet_batches(path), msgspec.json.decode(empty_rows)

    def pages() -> Iterator[list[Json]]:
        with path.open("rb") as file:
            while page := list(map(msgspec.json.decode, islice(file, BATCH_ROWS))):
                yield page

    types: dict[str, pa.DataType] = {}
    for page in pages():
        for name in dict.fromkeys(name for row in page for name in row):
            found = column_of([row.get(name) for row in page]).type
            types[name] = _common(types.get(name, found), found)
    schema = pa.schema(types.items())
    columns = (
        [column_of([row.get(n) for row in page], t) for n, t in types.items()] for page in pages()
    )
    return schema, (pa.record_batch(each, schema=schema) for each in columns), []


def _common(first: pa.DataType, second: pa.DataType) -> pa.DataType:
    """A type that holds all of the values exactly, which is text if no other does."""
    try:
        both = [pa.schema([("", first)]), pa.schema([("", second)])]
        kind = pa.unify_schemas(both, promote_options="permissive").types[0]
    except pa.ArrowException:
        return pa.string()
    return pa.string() if "struct<>" in str(kind) else kind


def _in_batches(rows: Iterable[tuple[int, str]]) -> Iterator[list[tuple[int, str]]]:
    results, size = [], 0
    for row, line in rows:
        results.append((row, line))
        if (size := size + len(line)) >= _BATCH_BYTES:
            yield results
            results, size = [], 0
    if results:
        yield results


def _cells(result: Json, asked: Any) -> Json:
    """`asked` is the schema of the whole job's answers, if it has one."""
    ours, response = result["crossdock"], result["response"]
    cells = {"custom_id": result["custom_id"], "pool": ours.get("pool")}
    if error := result["error"]:
        cells["error"] = f"{error['code']}: {error['message']}"
    if not response or response["status_code"] != 200:
        return cells
    body = response["body"]
    usage = body.get("usage") or {}
    cells["prompt_tokens"] = usage.get("prompt_tokens", usage.get("input_tokens"))
    cells["completion_tokens"] = usage.get("completion_tokens", usage.get("output_tokens"))
    if "data" in body:
        items = sorted(body["data"], key=lambda item: item.get("index") or 0)
        vectors = [_unpacked(item["embedding"]) for item in items]
        cells["embedding"] = vectors[0] if len(vectors) == 1 else None
        return cells | {"embeddings": vectors}
    said = said_in(body, asked is not None or "matches_schema" in ours)
    if isinstance(said.get("refusal"), str) and not said["answer"]:
        cells.setdefault("error", f"refusal: {said['refusal']}")
    if (kind := _type_of(asked)) != pa.string():
        text, value = said["answer"], _decoded(said["answer"], Any)
        said["answer"] = value if _fits(value, kind) else None
        if text and said["answer"] is None:
            said["answer_text"] = text
    return said | cells


def _unpacked(vector: str | list[float]) -> list[float]:
    return array("f", base64.b64decode(vector)).tolist() if isinstance(vector, str) else vector


def _spread_types(schema: Any) -> dict[str, pa.DataType]:
    properties = schema.get("properties") if isinstance(schema, dict) else None
    if not properties:
        raise ValueError(
            "Answers can be spread only if the job was given a schema with properties."
        )
    return {name: _type_of(schema) for name, schema in properties.items()}


def _type_of(schema: Any) -> pa.DataType:
    """Whatever is not one kind of number or a truth value is text, or JSON."""
    options = schema.get("anyOf", [schema]) if isinstance(schema, dict) else [{}]
    kinds = set()
    for option in options:
        option = option if isinstance(option, dict) else {}
        kind = option.get("type") or [_JSON_TYPES.get(type(v)) for v in option.get("enum", [""])]
        kinds |= set(kind) if isinstance(kind, list) else {kind}
    kinds.discard("null")
    return _TYPES.get(kinds.pop() or "", pa.string()) if len(kinds) == 1 else pa.string()


def _decoded(answer: Any, kind: Any) -> Any:
    try:
        return msgspec.json.decode(answer, type=kind)
    except (ValueError, TypeError, RecursionError):  # The answer's own text is in another column.
        return None


def _fits(value: Any, kind: pa.DataType) -> bool:
    max_exact = 2**53 if kind == pa.float64() else 2**63 - 1
    if type(value) is float and kind == pa.int64():  # To JSON Schema, 5.0 is an integer.
        return value.is_integer() and abs(value) <= 2**53
    return type(value) in _IS_A[kind] and (type(value) is float or abs(value) <= max_exact)


def _column(rows: list[Json], name: str, kind: pa.DataType) -> pa.Array:
    values: list[Any] = [row.get(name) for row in rows]
    if kind == pa.string():
        return pa.array(map(as_text, values), kind)
    if kind in _IS_A:
        values = [value if _fits(value, kind) else None for value in values]
    return pa.array(values, kind)
