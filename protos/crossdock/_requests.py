"""Turns the clients' arguments into protobuf requests."""

import json
import math
import os
import reprlib
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime, timedelta
from numbers import Integral
from typing import IO, Any, Literal, Protocol, TypedDict, TypeVar

from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message

from crossdock._moments import read_moment
from crossdock._tables.sources import Source
from crossdock.errors import CrossdockError
from crossdock.v1 import inference_pb2, jobs_pb2

Seconds = float | timedelta
Deadline = Seconds | datetime | str
"""From now, or a moment. Text is a time of day or a timestamp, by default in the local zone."""
Messages = str | Sequence[Mapping[str, Any] | inference_pb2.Message]
Prompts = str | Sequence[str] | Sequence[int] | Sequence[Sequence[int]]
Tools = Sequence[Mapping[str, Any] | inference_pb2.Tool]


class ArrowTable(Protocol):
    """A table of pandas, Polars, Arrow, DuckDB and others."""

    def __arrow_c_stream__(self, requested_schema: Any = None) -> object: ...


JobFile = str | os.PathLike[str] | bytes | IO[bytes] | ArrowTable

_Request = TypeVar("_Request", bound=Message)

_PROTOBUFS_ERRORS = (
    TypeError,
    ValueError,
    AttributeError,
    OverflowError,
    RecursionError,
    SystemError,
)
_CHUNK_BYTES = 256 * 1024
_LANES = {"interactive": inference_pb2.LANE_INTERACTIVE, "batch": inference_pb2.LANE_BATCH}


class RoutingOptions(TypedDict, total=False):
    """The keyword arguments that choose where a call runs."""

    model: str | None
    lane: Literal["interactive", "batch"] | None
    labels: Mapping[str, str] | None
    pool: str | None
    deadline: Seconds | None
    eval: bool
    revision: str | None
    options: Mapping[str, Any] | None


class GenerateOptions(RoutingOptions, total=False):
    """The keyword arguments of `generate` and `stream_generate`."""

    prompt: Prompts | None
    max_tokens: int | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    seed: int | None
    stop: str | Sequence[str] | None
    tools: Tools | None
    tool_choice: str | None
    logprobs: int | None
    frequency_penalty: float | None
    presence_penalty: float | None
    run: str
    n: int | None
    return_token_ids: bool
    echo: bool
    prompt_logprobs: int | None
    reasoning_effort: str | None
    resume: bool | None
    return_json: bool


class JobOptions(TypedDict, total=False):
    """The keyword arguments of `submit_job`."""

    model: str | None
    deadline: Deadline | None
    reuse: str | None
    max_usd: float | None
    eval: bool
    pool: str | None
    labels: Mapping[str, str] | None
    dry_run: bool
    idempotency_key: str | None
    filename: str | None
    prompt_field: str | None
    template: str | None
    id_field: str | None
    route: str | None
    system: str | None
    max_tokens: int | None
    temperature: float | None
    body: Mapping[str, Any] | None
    schema: Mapping[str, Any] | None
    sheet: str | None
    sample: int | None
    seed: int | None
    resume: bool | None
    revision: str | None


def build(kind: type[_Request], **arguments: Any) -> _Request:
    """A request of the arguments that are not None. An error names the one at fault."""
    given = {name: value for name, value in arguments.items() if value is not None}
    try:
        return kind(**_fields(kind, given))
    except _PROTOBUFS_ERRORS:
        for name, value in given.items():
            if name not in kind.DESCRIPTOR.fields_by_name:
                raise ValueError(f"There is no argument {name!r}.") from None
            try:
                kind(**_fields(kind, {name: value}))
            except _PROTOBUFS_ERRORS as error:
                raise ValueError(f"{name} cannot be {reprlib.repr(value)}: {error}") from None
        raise


def _fields(kind: type[Message], given: dict[str, Any]) -> dict[str, Any]:
    fields = dict(given)
    if "lane" in fields:
        if fields["lane"] not in _LANES:
            raise ValueError("a lane is 'interactive' or 'batch'")
        fields["lane"] = _LANES[fields["lane"]]
    if isinstance(fields.get("deadline"), str):
        fields["deadline"] = read_moment(fields["deadline"], time.time())
    if isinstance(fields.get("deadline"), datetime):
        fields["deadline_at"] = fields.pop("deadline").timestamp()
    if isinstance(fields.get("deadline"), int | float):
        fields["deadline"] = timedelta(seconds=fields["deadline"])
    for name in ("stop", "input", "documents"):
        if isinstance(fields.get(name), str):
            fields[name] = [fields[name]]
    if not isinstance(fields.get("prompt", ""), str):
        fields["prompts"] = _prompts(fields.pop("prompt"))
    if "input" in fields:
        fields["input"] = list(fields["input"])
        if not all(isinstance(text, str) for text in fields["input"]):
            fields["prompts"] = _prompts(fields.pop("input"))
    if isinstance(messages := fields.get("messages"), str):
        fields["messages"] = [{"role": "user", "content": messages}]
    elif messages is not None:
        fields["messages"] = list(map(_message, messages))
    # The Struct goes too, for a router that knows only that.
    if isinstance(fields.get("options"), dict) and kind is inference_pb2.GenerateRequest:
        fields["options_json"] = _json(fields["options"])
    if "tools" in fields:
        fields["tools"] = [
            {**tool, "parameters_json": _json(tool["parameters"])}
            if isinstance(tool, Mapping) and isinstance(tool.get("parameters"), dict)
            else tool
            for tool in fields["tools"]
        ]
    return fields


def _prompts(given: Sequence[Any]) -> list[dict[str, Any]]:
    if isinstance(given, bytes | Mapping):
        raise TypeError("give text or token ids")
    each = [given] if len(given) and isinstance(given[0], Integral) else given
    return [{"text" if isinstance(one, str) else "token_ids": one} for one in each]


def _message(message: Any) -> Any:
    """Moves a `content` that is a list to `parts`. A part with a `type` is in OpenAI's form."""
    if not (isinstance(message, Mapping) and isinstance(message.get("content"), list)):
        return message
    parts = [
        {"json": _json(part)} if isinstance(part, dict) and "type" in part else part
        for part in message["content"]
    ]
    return {**message, "content": "", "parts": [*parts, *message.get("parts", ())]}


def _json(value: dict[str, Any]) -> str:
    return json.dumps(value, allow_nan=False, default=MessageToDict)


def check_timeout(timeout: float | None) -> float | None:
    if not (timeout is None or (isinstance(timeout, int | float) and math.isfinite(timeout))):
        raise ValueError(f"timeout cannot be {reprlib.repr(timeout)}: give seconds, or None")
    return timeout


def job_options(options: JobOptions) -> jobs_pb2.JobOptions:
    fields: dict[str, Any] = {**options, "sheet": None}
    body, schema = fields.pop("body", None) or {}, fields.pop("schema", None)
    try:
        if schema is not None:
            shape = {"name": "answer", "schema": dict(schema)}
            if fields.get("route") == "responses":
                body = {**body, "text": {"format": {"type": "json_schema", **shape}}}
            else:
                body = {**body, "response_format": {"type": "json_schema", "json_schema": shape}}
        fields["body_json"] = _json(dict(body)) if body else None
    except _PROTOBUFS_ERRORS as error:
        raise ValueError(f"body and schema must be JSON objects: {error}") from None
    return build(jobs_pb2.JobOptions, **fields)


@contextmanager
def submit_requests(
    source: Source, options: jobs_pb2.JobOptions
) -> Iterator[Iterator[jobs_pb2.SubmitJobRequest]]:
    options.filename = options.filename or source.name or ""
    options.table_bytes = source.table.stat().st_size if source.table else 0
    first = jobs_pb2.SubmitJobRequest(options=options, chunk=source.stream.read(_CHUNK_BYTES))
    failures: list[Exception] = []

    def chunks(stream: IO[bytes]) -> Iterator[jobs_pb2.SubmitJobRequest]:
        while chunk := stream.read(_CHUNK_BYTES):
            yield jobs_pb2.SubmitJobRequest(chunk=chunk)

    def messages() -> Iterator[jobs_pb2.SubmitJobRequest]:
        yield first
        try:
            yield from chunks(source.stream)
            if source.table:
                with source.table.open("rb") as table:
                    yield from chunks(table)
        except Exception as error:
            failures.append(error)
            raise

    try:
        yield messages()
    except CrossdockError as error:
        error.args = (source.in_its_words(str(error)),)
        raise
    finally:
        if failures:  # gRPC cancels the call when a read fails, but does not say why
            raise failures[0]


def with_warnings(job: jobs_pb2.Job, source: Source) -> jobs_pb2.Job:
    job.warnings[:] = [*source.warnings, *map(source.in_its_words, job.warnings)]
    return job
