"""Reads tables with Arrow. The router gets the named columns as JSON Lines, and all as Parquet."""

import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from python_calamine import CalamineError, CalamineWorkbook

from crossdock._tables.columns import BATCH_ROWS, column_of, parquet_batches, plain_values, slices
from crossdock._tables.names import unique_names
from crossdock._tables.sources import Source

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
    # pandas's notes would describe these columns alone, and its unnamed index is no column.
    names = [name for name in reader.schema.names if not name.startswith("__index_level_")]
    schema = pa.schema([reader.schema.field(name) for name in names])
    return _source(schema, [_Part("", pieces)], options, scratch)


def of_parquet(files: dict[str, Path], options: Mapping[str, Any], scratch: Path) -> Source:
    schemas = []
    for name, path in files.items():
        try:
            schemas.append(pq.read_schema(path).remove_metadata())
            schema = pa.unify_schemas(schemas, promote_options="permissive")
        except (pa.ArrowException, OSError) as error:
            raise ValueError(
                f"Cannot read {name} as a Parquet table like the others: {error}"
            ) from None
    schema = pa.schema([field for field in schema if not field.name.startswith("__index_level_")])
    parts = [_Part(name, parquet_batches(path)) for name, path in files.items()]
    return _source(schema, parts, options, scratch)


def of_workbooks(files: dict[str, Path], options: Mapping[str, Any], scratch: Path) -> Source:
    """Reads Excel files.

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
    try:
        with path.open("rb") as file:
            book = CalamineWorkbook.from_filelike(file)
        if sheet and sheet not in book.sheet_names:
            raise ValueError(
                f"{name} has no sheet {sheet!r}; its sheets: {', '.join(book.sheet_names)}."
            )
        for title in [sheet] if sheet else book.sheet_names:
            cells = book.get_sheet_by_name(title).to_python(skip_empty_area=False)
            for above, header in enumerate(cells[:_TITLE_ROWS], 1):
                if wanted <= {_same(str(_cell(cell))) for cell in header}:
                    return above, _rows(header, cells[above:])
    except CalamineError as error:
        raise ValueError(f"Cannot read {name} as a workbook: {error}") from None
    raise ValueError(f"No header row in {name} has {', '.join(map(repr, sorted(wanted)))}.")


def _rows(header: list[Any], cells: list[list[Any]]) -> list[dict[str, Any]]:
    names = unique_names("" if cell == "" else str(_cell(cell)) for cell in header)
    used = [
        at for at, cell in enumerate(header) if cell != "" or any(row[at] != "" for row in cells)
    ]
    return [{names[at]: _cell(row[at]) for at in used} for row in cells]


def _cell(value: Any) -> Any:
    """A cell's value. A sheet has no integers, and does not tell empty text from no value."""
    if isinstance(value, float) and value.is_integer() and abs(value) <= 2**53:
        return int(value)
    return None if value == "" else value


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
    """Each key that the router will look for, with its column. The first shows a row of totals."""
    if not schema.names:
        raise ValueError("The table has no rows with values.")
    columns = {name: name for name in schema.names[:1]}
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
    return columns


def _source(
    schema: pa.Schema, parts: list[_Part], options: Mapping[str, Any], scratch: Path
) -> Source:
    columns, lines, skipped = _columns(schema, _named(options)), 0, 0
    source = Source((scratch / "lines").open("w+b"), table=scratch / "table")
    encoder = msgspec.json.Encoder()
    with pq.ParquetWriter(source.table, schema, compression="zstd") as writer:
        for part in parts:
            source.starts.append((lines - part.rows_above, f"{part.name}, row".lstrip(", ")))
            for batch in _like(schema, part):
                filled = _filled(batch)
                values = [plain_values(batch[column]) for column in columns.values()]
                for has_any, *row in zip(filled.to_pylist(), *values, strict=True):
                    cells = {
                        key: "" if cell is None else cell
                        for key, cell in zip(columns, row, strict=True)
                    }
                    # A blank line for an empty row keeps the numbers of the others.
                    source.stream.write(encoder.encode(cells) + b"\n" if has_any else b"\n")
                kept = slices(batch, pc.indices_nonzero(filled).to_pylist())
                writer.write_table(pa.Table.from_batches(kept, schema))
                lines, skipped = lines + len(batch), skipped + filled.false_count
            # Room for the next part's titles, so that every line is in one part only.
            source.stream.write(b"\n" * _TITLE_ROWS)
            lines += _TITLE_ROWS
    if skipped:
        source.warnings.append(
            f"{'1 row is' if skipped == 1 else f'{skipped:,} rows are'} skipped, as empty."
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


def _filled(batch: pa.RecordBatch) -> pa.BooleanArray:
    filled = pa.repeat(False, len(batch))
    for column in batch.columns:
        filled = pc.or_(filled, pc.is_valid(column))
    return filled
