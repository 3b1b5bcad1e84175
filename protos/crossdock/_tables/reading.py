"""Reads tables with Arrow. The router gets the named columns as JSON Lines, and all as Parquet."""

import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from crossdock._tables.answers import as_text
from crossdock._tables.columns import BATCH_ROWS, column_of, parquet_batches, plain_values, slices
from crossdock._tables.earlier import find_earlier
from crossdock._tables.frames import EMPTY_ROWS, UNNAMED_INDEX, index_notes
from crossdock._tables.names import unique_names
from crossdock._tables.sources import Source, with_arrow

_TITLE_ROWS = 30


class _Part(NamedTuple):
    name: str
    batches: Iterable[pa.RecordBatch]
    rows_above: int = 0


def of_frame(frame: Any, options: Mapping[str, Any], scratch: Path) -> Source:
    try:
        reader = pa.RecordBatchReader.from_stream(frame)
    except (pa.ArrowException, ValueError, TypeError, OverflowError) as error:
        raise ValueError(f"Arrow cannot read the table: {error}") from None
    pieces = (b.slice(at, BATCH_ROWS) for b in reader for at in range(0, len(b), BATCH_ROWS))
    schema = reader.schema.with_metadata(index_notes(reader.schema))
    return _source(schema, [_Part("", pieces)], options, scratch, is_frame=True)


def of_parquet(files: dict[str, Path], options: Mapping[str, Any], scratch: Path) -> Source:
    schemas = []
    for name, path in files.items():
        try:
            schemas.append(pq.read_schema(path))
            schema = pa.unify_schemas(schemas, promote_options="permissive")
        except (pa.ArrowException, OSError) as error:
            raise ValueError(
                f"Cannot read {name} as a Parquet table like the others: {error}"
            ) from None
    parts = [_Part(name, parquet_batches(path)) for name, path in files.items()]
    if len(files) == 1 and (notes := index_notes(schema)):
        return _source(schema.with_metadata(notes), parts, options, scratch, is_frame=True)
    schema = pa.schema([field for field in schema if not field.name.startswith(UNNAMED_INDEX)])
    return _source(schema, parts, options, scratch)


def of_workbooks(files: dict[str, Path], options: Mapping[str, Any], scratch: Path) -> Source:
    """Reads Excel and OpenDocument files.

    The header is the first row that has the named columns, so titles may stand above it.
    """
    wanted = {_same(name) for name in _named(options)}
    sheets = [
        (name, *_sheet(name, path, options.get("sheet"), wanted)) for name, path in files.items()
    ]
    rows = [row for _, _, own in sheets for row in own]
    names = dict.fromkeys(name for _, _, own in sheets for name in (own[0] if own else ()))
    table = pa.table({name: column_of([row.get(name) for row in rows]) for name in names})
    parts, start = [], 0
    for name, above, own in sheets:
        parts.append(_Part(name, table.slice(start, len(own)).to_batches(BATCH_ROWS), above))
        start += len(own)
    return _source(table.schema, parts, options, scratch)


def _sheet(
    name: str, path: Path, sheet: str | None, wanted: set[str]
) -> tuple[int, list[dict[str, Any]]]:
    """The row on which the header is, and the rows below."""
    sheets = with_arrow("workbooks").sheets_of(name, path)
    if sheet and sheet not in sheets:
        raise ValueError(f"{name} has no sheet {sheet!r}; its sheets: {', '.join(sheets)}.")
    for rows in [sheets[sheet]] if sheet else sheets.values():
        for above, cells in enumerate(islice(rows, _TITLE_ROWS), 1):
            header = [as_text(cell) or "" for cell in cells]
            titles = list(map(_same, header))
            if wanted <= set(titles):
                if twice := next((each for each in wanted if titles.count(each) > 1), None):
                    raise ValueError(f"{name}, row {above}: two columns are named {twice!r}.")
                return above, _rows(header, list(rows))
    raise ValueError(f"No header row in {name} has {', '.join(map(repr, sorted(wanted)))}.")


def _rows(header: list[str], cells: list[list[Any]]) -> list[dict[str, Any]]:
    while cells and all(cell is None for cell in cells[-1]):  # These rows have only a style.
        cells.pop()
    columns = list(zip_longest(header, *cells))
    names = unique_names(column[0] or "" for column in columns)
    used = {
        name: column[1:]
        for name, column in zip(names, columns, strict=True)
        if any(cell not in (None, "") for cell in column)
    }
    return [dict(zip(used, row, strict=True)) for row in zip(*used.values(), strict=True)]


def _named(options: Mapping[str, Any]) -> list[str]:
    template = (options.get("template") or "").replace("{{", "").replace("}}", "")
    names = [options.get("prompt_field"), *re.findall(r"\{(\w[\w .-]*)\}", template)]
    if not any(names):
        raise ValueError(
            "For a table, name its prompt's column (--prompt-field) or give a --template."
        )
    return list(filter(None, [*names, options.get("id_field")]))


def _same(name: str) -> str:
    return " ".join(name.casefold().split())


def _columns(schema: pa.Schema, named: list[str]) -> dict[str, str]:
    """Each key that the router will look for, with its column, in the table's order.

    The first column shows a row of totals, and an earlier job's columns show its failures.
    """
    if not schema.names:
        raise ValueError("The table has no rows with values.")
    columns: dict[str, str] = {}
    alike = {_same(name): name for name in schema.names} | {name: name for name in schema.names}
    for name in named:
        key = next(
            (k for k in (name, name.partition(".")[0]) if k in alike or _same(k) in alike), None
        )
        if key is None:
            raise ValueError(
                f"The table has no column {name!r}; its columns: {', '.join(schema.names[:30])}."
            )
        columns[key] = alike.get(key) or alike[_same(key)]
    for name in [schema.names[0], *find_earlier(schema.names, named).columns]:
        if name not in columns.values():
            columns[name] = name
    return dict(sorted(columns.items(), key=lambda pair: schema.names.index(pair[1])))


def _source(
    schema: pa.Schema,
    parts: list[_Part],
    options: Mapping[str, Any],
    scratch: Path,
    is_frame: bool = False,
) -> Source:
    """A frame's empty rows are stored too, so that its results can have the same rows."""
    named = _named(options)
    columns, lines, skipped = _columns(schema, named), 0, list[int]()
    source = Source((scratch / "lines").open("w+b"), table=scratch / "table")
    encoder = msgspec.json.Encoder()
    with pq.ParquetWriter(source.table, schema, compression="zstd") as writer:
        for part in parts:
            source.starts.append((lines - part.rows_above, f"{part.name}, row".lstrip(", ")))
            for batch in _like(schema, part):
                filled = _filled(batch, named)
                values = [plain_values(batch[column]) for column in columns.values()]
                for has_any, *row in zip(filled.to_pylist(), *values, strict=True):
                    cells = {
                        key: "" if cell is None else cell
                        for key, cell in zip(columns, row, strict=True)
                    }
                    # A blank line for an empty row keeps the numbers of the others.
                    source.stream.write(encoder.encode(cells) + b"\n" if has_any else b"\n")
                kept = (
                    [batch] if is_frame else slices(batch, pc.indices_nonzero(filled).to_pylist())
                )
                writer.write_table(pa.Table.from_batches(kept, schema))
                skipped += (
                    lines + row for row in pc.indices_nonzero(pc.invert(filled)).to_pylist()
                )
                lines += len(batch)
            # Room for the next part's titles, so that every line is in one part only.
            source.stream.write(b"\n" * _TITLE_ROWS)
            lines += _TITLE_ROWS
        if is_frame and skipped:
            writer.add_key_value_metadata({EMPTY_ROWS: encoder.encode(skipped)})
    if count := len(skipped):
        source.warnings.append(
            "1 empty row is skipped." if count == 1 else f"{count:,} empty rows are skipped."
        )
    source.stream.seek(0)
    return source


def _like(schema: pa.Schema, part: _Part) -> Iterator[pa.RecordBatch]:
    try:
        for batch in part.batches:
            has = batch.schema.names
            columns = [
                batch[f.name].cast(f.type) if f.name in has else pa.nulls(len(batch), f.type)
                for f in schema
            ]
            yield pa.record_batch(columns, schema=schema)
    except (pa.ArrowException, OSError) as error:
        raise ValueError(f"Cannot read {part.name or 'the table'}: {error}") from None


def _filled(batch: pa.RecordBatch, named: list[str]) -> pa.BooleanArray:
    """Which rows have a value. An index counts only if the job names it."""
    filled = pa.repeat(False, len(batch))
    index = (batch.schema.pandas_metadata or {}).get("index_columns", ())
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        if name not in index or name in named:
            filled = pc.or_(filled, pc.is_valid(column))
    return filled
