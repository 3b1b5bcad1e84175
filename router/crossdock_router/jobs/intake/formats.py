"""Turns a job file, in any form that we accept, into requests."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, cast
from urllib.parse import urlsplit

import msgspec

from crossdock_backends.routes import JOB_PATHS, ONLY_READ
from crossdock_router import limits
from crossdock_router.calls.bodies import PROMPT_FIELDS, Body, edit_body, read_body
from crossdock_router.errors import RouterError
from crossdock_router.jobs.intake.csv_rows import csv_rows
from crossdock_router.jobs.intake.json_rows import PADDING, json_rows
from crossdock_router.jobs.intake.oddities import Oddities
from crossdock_router.jobs.intake.text import BadFile, open_text
from crossdock_router.jobs.storage.records import Problem, Reading

_PLACEHOLDER = re.compile(r"\{\{|\}\}|\{(\w[\w .-]*)\}")
_JSON_SCALAR = re.compile(r"\s*(null|true|false|-?\d+)\s*$", re.MULTILINE)
_ROUTES = {path.removeprefix("/v1/"): route for route, path in JOB_PATHS.items()}
_COMMENTS = re.compile(r"(\s*(#|//|```).*\n)+(?=\s*[{\[])")
_HEAD_CHARS = 256 * 1024
_LIMIT_FIELDS = ("max_tokens", "max_completion_tokens", "max_output_tokens")


class Entry(NamedTuple):
    """One valid request of a job file."""

    line: int
    custom_id: str
    route: str
    data: bytes
    body: Body
    row: bytes = b""
    """All of a plain row, as a JSON object."""


_Request = tuple[str | int | None, str, bytes, Body]
"""A request's custom id, route and body."""


class _BatchLine(msgspec.Struct, gc=False):
    custom_id: str | int | None = None
    method: str | None = None
    url: str | None = None
    body: msgspec.Raw = msgspec.Raw()


class _BadLine(Exception):
    def __init__(self, message: str, code: str = "invalid_request") -> None:
        super().__init__(message)
        self.code = code


_decode_batch_line = msgspec.json.Decoder(_BatchLine).decode


def route_of(url: str) -> str | None:
    path = urlsplit(url).path if "?" in url or "://" in url else url
    return _ROUTES.get(("/" + path.strip().strip("/")).rpartition("/v1/")[2].lstrip("/"))


def read_entries(
    path: Path, encoding: str, reading: Reading, oddities: Oddities, filename: str
) -> Iterator[Entry | Problem]:
    fields, common = _fields(reading), _common_fields(reading)
    in_template = list(filter(None, _PLACEHOLDER.findall(reading.template)))
    in_prompt = in_template or [reading.prompt_field]
    with open_text(path, encoding) as text:
        head = text.read(_HEAD_CHARS)
    is_json = head.lstrip(PADDING)[:1] in ("{", "[", "") or _COMMENTS.match(head.lstrip(PADDING))
    if not (fields or is_json or "{" in head or _JSON_SCALAR.match(head)):
        raise BadFile(1, "not JSON; to submit a CSV file, give --model and --prompt-field")
    with open_text(path, encoding) as text:
        rows: Iterator[Any]
        if is_json or not fields:
            rows = ((line, row, None) for line, row in json_rows(text, head))
        else:
            is_tsv = filename.lower().removesuffix(".gz").endswith((".tsv", ".tab"))
            rows = csv_rows(text, head, fields, oddities, is_tsv)
        for number, item in enumerate(rows, 1):
            if isinstance(item, Problem):
                yield item
                continue
            line, row, cells = cast(tuple[int, Any, Any], item)
            failed = False
            try:
                if not fields:
                    yield _entry(line, *_batch_line(row, reading), reading, common)
                    continue
                record = row if cells else _decode(msgspec.json.decode, row)
                failed = oddities.failed_earlier(line, cells or record, in_prompt)
                texts = {name: _text(record, name) for name in in_template}
                entry = _entry(line, *_plain_row(number, record, texts, reading), reading, common)
                oddities.see(line, cells or record, texts)
                yield entry._replace(row=msgspec.json.encode(cells or record))
            except _BadLine as error:
                cause = ", since the row failed in an earlier job" * failed
                yield Problem(line, f"{error}{cause}", error.code)
            except RouterError as error:
                yield Problem(line, str(error).rstrip("."))


def _fields(reading: Reading) -> list[str]:
    """Returns the fields that each plain row must have. A file of batch lines needs none."""
    if reading.route and reading.route not in JOB_PATHS:
        raise BadFile(None, f"the route is one of {', '.join(JOB_PATHS)}, not {reading.route!r}")
    if reading.prompt_field and reading.template:
        raise BadFile(None, "give --prompt-field or --template, not both")
    if not (reading.prompt_field or reading.template):
        if reading.system or reading.id_field:
            raise BadFile(None, "--system and --id-field go with --prompt-field or --template")
        return []
    fields = list(filter(None, _PLACEHOLDER.findall(reading.template) or [reading.prompt_field]))
    if not fields:
        raise BadFile(None, "the template names no field; write one as {question}")
    if not reading.model:
        raise BadFile(None, "a plain file names no model; give --model")
    if reading.route == "rerank":
        raise BadFile(None, "rerank takes batch lines, each with a query and its documents")
    if reading.system and reading.route in ("completions", "embeddings"):
        raise BadFile(None, f"--system does not apply to {reading.route}")
    return [*fields, reading.id_field] if reading.id_field else fields


def _common_fields(reading: Reading) -> dict[str, Any]:
    if len(reading.body_json) > limits.BODY_JSON_BYTES:
        raise BadFile(None, f"the body's fields take over {limits.BODY_JSON_BYTES:,} bytes")
    try:
        fields = msgspec.json.decode(reading.body_json or "{}", type=dict[str, Any])
        read_body(msgspec.json.encode(fields))
    except (ValueError, RecursionError, RouterError) as error:
        raise BadFile(None, f"the body's fields are wrong: {error}") from None
    for name in fields.keys() & {"model", "stream", "background", *PROMPT_FIELDS.values()}:
        raise BadFile(None, f"the body's fields cannot set `{name}` for every line")
    return fields


def _decode(decode: Any, row: str) -> Any:
    try:
        if row.startswith("{"):
            return decode(row.removesuffix(","))
        kind = type(msgspec.json.decode(row)).__name__
    except msgspec.ValidationError as error:
        raise _BadLine(str(error)) from None
    except RecursionError:
        raise _BadLine("the JSON is nested too deeply", "invalid_json") from None
    except ValueError as error:
        cause = "it is cut short" if "truncated" in str(error) else str(error)
        if row.startswith(("#", "//", "```")):
            cause = "it has no comments or code fences; remove this line"
        elif re.search(r":\s*(NaN|-?Infinity)\b", row):
            cause = "it has no NaN or Infinity; use null"
        raise _BadLine(f"not valid JSON: {cause}", "invalid_json") from None
    names = {"NoneType": "null", "list": "an array", "str": "a string", "bool": "true or false"}
    raise _BadLine(f"expected a JSON object, found {names.get(kind, 'a number')}", "invalid_json")


def _batch_line(row: str, reading: Reading) -> _Request:
    given = _decode(_decode_batch_line, row)
    data = bytes(given.body)
    if not data:
        names = ", ".join(name[:30] for name in list(_decode(msgspec.json.decode, row))[:10])
        raise _BadLine(
            f"has no `body` (its fields: {names}); for plain rows give --model and --prompt-field"
        )
    if given.method and given.method.strip().upper() != "POST":
        raise _BadLine(f"the method must be POST, not {given.method[:20]!r}")
    body = read_body(data)
    if given.url:
        route = route_of(given.url)
    else:
        guess = "chat" if body.messages else "completions" if body.prompt else None
        route = reading.route or guess
    if route is None:
        found = repr(given.url[:80]) if given.url else "missing"
        raise _BadLine(
            f"`url` is {found}; use one of {', '.join(JOB_PATHS.values())}", "invalid_url"
        )
    return given.custom_id, route, data, body


def _plain_row(
    number: int, record: Mapping[str, Any], texts: Mapping[str, str], reading: Reading
) -> _Request:
    route = reading.route or "chat"
    if reading.template:
        prompt = _PLACEHOLDER.sub(
            lambda found: texts[found[1]] if found[1] else found[0][0], reading.template
        )
    else:
        prompt = _lookup(record, reading.prompt_field)
        is_chat = route == "chat" and isinstance(prompt, list) and prompt
        if not (is_chat and isinstance(prompt[0], dict)):
            prompt = _text(record, reading.prompt_field)
            if not prompt.strip():
                raise _BadLine(f"{reading.prompt_field!r} is empty")
    request: dict[str, Any] = {"model": reading.model, PROMPT_FIELDS[route]: prompt}
    if route == "chat":
        system = [{"role": "system", "content": reading.system}] if reading.system else []
        turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        request["messages"] = system + turns
    elif reading.system:
        request["instructions"] = reading.system
    custom_id = _text(record, reading.id_field) if reading.id_field else str(number)
    data = msgspec.json.encode(request)
    return custom_id, route, data, read_body(data)


def _lookup(record: Mapping[str, Any], field: str) -> Any:
    """Returns a field by name, or by a path such as `turns.0`."""
    if field in record:
        return record[field]
    value: Any = record
    try:
        for step in field.split("."):
            value = value[int(step) if isinstance(value, list) else step]
    except (LookupError, TypeError, ValueError):
        names = ", ".join(name[:30] for name in list(record)[:10])
        raise _BadLine(f"has no field {field!r} (its fields: {names})") from None
    return value


def _text(record: Mapping[str, Any], field: str) -> str:
    value = _lookup(record, field)
    if value is None:
        raise _BadLine(f"{field!r} is null")
    if isinstance(value, list | dict):
        inner = 0 if isinstance(value, list) else next(iter(value), "name")
        raise _BadLine(f"{field!r} is not text; name a part of it, such as {field}.{inner}")
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def _entry(
    line: int,
    custom_id: str | int | None,
    route: str,
    data: bytes,
    body: Body,
    reading: Reading,
    common: Mapping[str, Any],
) -> Entry:
    if custom_id is None or custom_id == "":
        raise _BadLine("has no `custom_id`", "missing_required_parameter")
    if len(str(custom_id)) > limits.CUSTOM_ID_CHARS:
        raise _BadLine(f"`custom_id` is longer than {limits.CUSTOM_ID_CHARS} characters")
    if body.prompt_json(route) in (b"", b"null"):
        raise _BadLine(f"the body has no `{PROMPT_FIELDS[route]}`", "missing_required_parameter")
    if not (reading.model or body.model):
        raise _BadLine("the body has no `model`; add one or give --model")
    if len(reading.model or body.model or "") > limits.NAME_CHARS:
        raise _BadLine(f"the model's name is longer than {limits.NAME_CHARS} characters")
    edits = dict(common)
    if reading.model and reading.model != body.model:
        edits["model"] = reading.model
    if body.stream or body.background or body.stream_options:
        edits |= dict.fromkeys(("stream", "stream_options", "background"))
    if reading.max_tokens is not None and route not in ONLY_READ:
        edits |= dict.fromkeys(_LIMIT_FIELDS)
        edits["max_output_tokens" if route == "responses" else "max_tokens"] = reading.max_tokens
    if reading.temperature is not None and route not in ONLY_READ:
        edits["temperature"] = reading.temperature
    if edits:
        data = edit_body(data, edits)
        body = read_body(data)
    return Entry(line, str(custom_id), route, data, body)
