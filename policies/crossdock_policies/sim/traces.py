"""Reads Azure CSV and Mooncake JSON Lines traces, and writes the latter."""

import csv
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from typing import Annotated, Any

import msgspec

from crossdock_policies.encoding import decode_text
from crossdock_policies.facts import Facts
from crossdock_policies.fleet.affinity import token_blocks
from crossdock_policies.sim.cells import (
    MAX_TOKENS,
    date_order,
    read_seconds,
    read_time,
    read_tokens,
)
from crossdock_policies.sim.recorded import LineOf, RecordedCall

BLOCK_TOKENS = 512
MAX_TRACE_BYTES = 1024**3
"""The max size of a trace after decompression."""

_MAX_ERRORS = 10
_REMARKS = ("# ", "//", "```")
_HEADER_WITHIN_LINES = 20
_COLUMNS = (
    ("timestamp", "time"),
    ("contexttokens", "prompttokens", "inputlength", "inputtokens"),
    ("generatedtokens", "completiontokens", "outputlength", "outputtokens"),
)
_FORMATS = (
    "expected CSV with the columns TIMESTAMP, ContextTokens and GeneratedTokens, "
    "or JSON Lines with timestamp, input_length and output_length"
)

_Tokens = Annotated[int, msgspec.Meta(ge=0, le=MAX_TOKENS)]


class TraceError(ValueError):
    """A trace cannot be read. The message names each bad line."""


class TraceCall(msgspec.Struct, frozen=True, gc=False):
    """One request of a trace, as token counts."""

    at: float
    """Seconds from the trace's first call."""
    prompt_tokens: int
    output_tokens: int
    prefix: tuple[int, ...] = ()
    """Ids of the prompt's blocks of `BLOCK_TOKENS`."""
    facts: Facts | None = None
    """The call's routing facts, which are only in traces that Crossdock exported."""
    needs: frozenset[str] = frozenset()
    pool_pin: str | None = None
    job: LineOf | None = None


class _Extras(msgspec.Struct):
    facts: Facts | None = None
    needs: frozenset[str] = frozenset()
    pool_pin: str | None = None
    job: LineOf | None = None


class _MooncakeLine(msgspec.Struct):
    timestamp: Annotated[float, msgspec.Meta(ge=0, le=1e15)]
    input_length: _Tokens
    output_length: _Tokens
    hash_ids: tuple[int, ...] | None = None
    crossdock: _Extras = msgspec.field(default_factory=_Extras)


def trace_line(call: RecordedCall, start: float) -> dict[str, Any]:
    """One line of a Mooncake trace, with what rules need under `crossdock`, headers apart."""
    is_eval = call.facts.eval_hint or "x-irid" in call.facts.headers
    facts = msgspec.structs.replace(
        call.facts, headers={}, labels=dict(call.facts.labels), eval_hint=is_eval
    )
    at, blocks = max(0, round((call.at - start) * 1000)), token_blocks(call.prefix, BLOCK_TOKENS)
    extras = _Extras(facts, call.needs, call.pool_pin)
    line = _MooncakeLine(at, facts.prompt_tokens, call.completion_tokens, tuple(blocks), extras)
    return dict(msgspec.to_builtins(line, order="deterministic"))


def job_line(at: float, prompt: int, output: int, job: LineOf, pin: str | None) -> dict[str, Any]:
    """One line of a Mooncake trace that runs as part of a job."""
    line = _MooncakeLine(round(at * 1000), prompt, output, (), _Extras(pool_pin=pin, job=job))
    return dict(msgspec.to_builtins(line))


def read_trace(data: bytes, source: str) -> list[TraceCall]:
    """The calls in time order, the first at 0. Raises TraceError, naming each bad line."""
    lines = re.split(r"\r*\n|\r", _text(data, source))
    lines = ["" if line.startswith(_REMARKS) else line for line in lines]
    first = next((line.strip() for line in lines if line.strip()), "")
    reader = _json_calls if first.startswith(("{", "[")) else _csv_calls
    calls, errors = [], []
    for number, outcome in reader(lines):
        if isinstance(outcome, TraceCall):
            calls.append(outcome)
            continue
        errors.append(f"{source}:{number}: {outcome}")
        if len(errors) == _MAX_ERRORS:
            break
    if errors:
        raise TraceError("\n".join(errors))
    if not calls:
        raise TraceError(f"{source}: the trace has no calls")
    calls.sort(key=lambda call: call.at)
    start = calls[0].at
    return [msgspec.structs.replace(call, at=round(call.at - start, 6)) for call in calls]


def _text(data: bytes, source: str) -> str:
    if data.startswith(b"PK\x03\x04"):
        raise TraceError(f"{source}: this is a workbook or a zip file; save the trace as CSV")
    try:
        if data.startswith(b"\x1f\x8b"):
            data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(MAX_TRACE_BYTES + 1)
        if len(data) > MAX_TRACE_BYTES:
            raise TraceError(f"{source}: the trace is over the limit of 1 GiB")
        return decode_text(data).removesuffix("\x1a")
    except (OSError, EOFError, zlib.error) as error:
        raise TraceError(f"{source}: damaged gzip data: {error}") from None
    except UnicodeDecodeError:
        raise TraceError(f"{source}: not text; {_FORMATS}") from None


def _json_calls(lines: list[str]) -> Iterator[tuple[int, TraceCall | str]]:
    """Numbered by line, or by item in a JSON array."""
    items: list[Any] = [line.strip() for line in lines]
    if next(item for item in items if item).startswith("["):
        try:
            items = msgspec.json.decode("\n".join(lines), type=list[msgspec.Raw])
        except (msgspec.DecodeError, RecursionError) as error:
            yield 1, f"{error}; {_FORMATS}"
            return
    decoder = msgspec.json.Decoder(_MooncakeLine, strict=False)
    for number, item in enumerate(items, 1):
        if not item:
            continue
        try:
            line = decoder.decode(item)
        except (msgspec.DecodeError, RecursionError) as error:
            yield number, str(error)
            continue
        sizes = line.input_length, line.output_length
        extras = msgspec.structs.astuple(line.crossdock)
        yield number, TraceCall(line.timestamp / 1000, *sizes, line.hash_ids or (), *extras)


def _csv_calls(lines: list[str]) -> Iterator[tuple[int, TraceCall | str]]:
    header = _find_header(lines)
    if header is None:
        if any(line.strip() for line in lines):
            yield 1, _FORMATS
        return
    start, delimiter, columns = header
    rows = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
    dated, order = False, date_order(lines[start:])
    try:
        names = next(rows)
        for row in rows:
            if not "".join(row).strip() or row == names:
                continue
            try:
                if len(row) <= max(columns) or "".join(row[len(names) :]).strip():
                    raise ValueError(f"expected {len(names)} values, found {len(row)}")
                time, prompt, output = (row[column].strip() for column in columns)
                at = read_time(time, order) if dated or ":" in time else read_seconds(time)
                call = TraceCall(at, read_tokens(prompt), read_tokens(output))
                dated |= ":" in time
            except ValueError as error:
                yield start + rows.line_num, str(error)
            else:
                yield start + rows.line_num, call
    except csv.Error as error:
        yield start + rows.line_num, str(error)


def _find_header(lines: list[str]) -> tuple[int, str, list[int]] | None:
    """The header's line, the delimiter and our columns. A title may stand above it."""
    for index, line in enumerate(lines[:_HEADER_WITHIN_LINES]):
        for delimiter in ",;\t|":
            names = [re.sub("[^a-z]", "", name.lower()) for name in line.split(delimiter)]
            found = [[names.index(name) for name in known if name in names] for known in _COLUMNS]
            if all(found):
                return index, delimiter, [positions[0] for positions in found]
    return None
