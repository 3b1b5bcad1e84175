"""A job's results as a table: the input's columns, and then the answer's."""

import base64
from array import array
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from crossdock._tables.answers import answer_of, as_text
from crossdock._tables.columns import BATCH_ROWS, column_of, parquet_batches, slices
from crossdock._tables.names import unique_names
from crossdock.v1.jobs_pb2 import TableHeader

Json = dict[str, Any]

_BATCH_BYTES = 2 << 20
_TYPES = {"integer": pa.int64(), "number": pa.float64(), "boolean": pa.bool_()}
_IS_A = {pa.int64(): (int,), pa.float64(): (int, float), pa.bool_(): (bool,)}


def result_reader(
    header: TableHeader, table: Path, lines: Iterable[str], spread: bool
) -> pa.RecordBatchReader:
    """A reader of the input's rows joined with their results.

    `table` holds the rows, and `lines` holds results in the same order, perhaps not for every row.
    """
    given, rows = _input(header.format, table)
    own = {"custom_id": pa.string()}
    if set(header.routes) != {"embeddings"}:
        own["answer"] = pa.string()
    if "embeddings" in header.routes:
        own["embedding"] = pa.list_(pa.float32())
        if not header.single_inputs:
            own["embeddings"] = pa.list_(own["embedding"])
    own |= {"finish_reason": pa.string(), "error": pa.string(), "prompt_tokens": pa.int64()}
    own |= {"completion_tokens": pa.int64(), "pool": pa.string()}
    spreading = _spread_types(header.body_json) if spread else {}
    names = unique_names([*given.names, *own, *spreading])
    schema = pa.schema(zip(names, [*given.types, *own.values(), *spreading.values()], strict=True))
    cursor = _Cursor(given, rows)

    def batches() -> Iterator[pa.RecordBatch]:
        for results in _in_batches(lines):
            numbers = [int(result["id"][-8:], 16) for result in results]
            columns = cursor.take([header.rows[n] for n in numbers] if header.rows else numbers)
            cells = list(map(_cells, results))
            columns += [
                pa.array([row.get(name) for row in cells], kind) for name, kind in own.items()
            ]
            answers = [_object(row.get("answer")) for row in cells] if spreading else []
            columns += [_spread(answers, name, kind) for name, kind in spreading.items()]
            yield pa.record_batch(columns, schema=schema)

    return pa.RecordBatchReader.from_batches(schema, batches())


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


def _input(form: str, path: Path) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
    if form == "parquet":
        return pq.read_schema(path), parquet_batches(path)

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
    return schema, (pa.record_batch(each, schema=schema) for each in columns)


def _common(first: pa.DataType, second: pa.DataType) -> pa.DataType:
    """A type that holds all of the values exactly, which is text if no other does."""
    try:
        both = [pa.schema([("", first)]), pa.schema([("", second)])]
        kind = pa.unify_schemas(both, promote_options="permissive").types[0]
    except pa.ArrowException:
        return pa.string()
    return pa.string() if "struct<>" in str(kind) else kind


def _in_batches(lines: Iterable[str]) -> Iterator[list[Json]]:
    results, size = [], 0
    for line in lines:
        results.append(msgspec.json.decode(line))
        if (size := size + len(line)) >= _BATCH_BYTES:
            yield results
            results, size = [], 0
    if results:
        yield results


def _cells(result: Json) -> Json:
    cells = {"custom_id": result["custom_id"], "pool": result["crossdock"].get("pool")}
    if error := result["error"]:
        return cells | {"error": f"{error['code']}: {error['message']}"}
    body = result["response"]["body"]
    usage = body.get("usage") or {}
    cells["prompt_tokens"] = usage.get("prompt_tokens", usage.get("input_tokens"))
    cells["completion_tokens"] = usage.get("completion_tokens", usage.get("output_tokens"))
    if "data" in body:
        items = sorted(body["data"], key=lambda item: item.get("index") or 0)
        vectors = [_unpacked(item["embedding"]) for item in items]
        return cells | {
            "embedding": vectors[0] if len(vectors) == 1 else None,
            "embeddings": vectors,
        }
    cells["answer"], cells["finish_reason"] = answer_of(body)
    return cells


def _unpacked(vector: str | list[float]) -> list[float]:
    return array("f", base64.b64decode(vector)).tolist() if isinstance(vector, str) else vector


def _spread_types(body_json: str) -> dict[str, pa.DataType]:
    body = msgspec.json.decode(body_json or "{}")
    shape = (
        (body.get("response_format") or {}).get("json_schema")
        or (body.get("text") or {}).get("format")
        or {}
    )
    properties = (shape.get("schema") or {}).get("properties")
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
        kind = option.get("type") if isinstance(option, dict) else None
        kinds |= set(kind) if isinstance(kind, list) else {kind}
    kinds.discard("null")
    return _TYPES.get(kinds.pop() or "", pa.string()) if len(kinds) == 1 else pa.string()


def _object(answer: str | None) -> Json:
    try:
        return msgspec.json.decode(answer or "", type=Json)
    except ValueError:  # it was cut short, and `answer` has what there is
        return {}


def _spread(answers: list[Json], name: str, kind: pa.DataType) -> pa.Array:
    values: list[Any] = [answer.get(name) for answer in answers]
    if kind == pa.string():
        return pa.array(map(as_text, values), kind)
    max_exact = 2**53 if kind == pa.float64() else 2**63 - 1
    fits = (
        v if type(v) in _IS_A[kind] and (type(v) is float or abs(v) <= max_exact) else None
        for v in values
    )
    return pa.array(fits, kind)
