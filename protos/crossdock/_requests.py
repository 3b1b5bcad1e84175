"""Turns the clients' arguments into protobuf requests."""

import json
import math
import os
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import IO, Any, Literal, Protocol, TypedDict, TypeVar

from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message

from crossdock._tables.sources import Source
from crossdock.errors import CrossdockError
from crossdock.v1 import inference_pb2, jobs_pb2

Seconds = float | timedelta
Messages = str | Sequence[Mapping[str, Any] | inference_pb2.Message]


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
    options: Mapping[str, Any] | None


class GenerateOptions(RoutingOptions, total=False):
    """The keyword arguments of `generate` and `stream_generate`."""

    prompt: str | None
    max_tokens: int | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    seed: int | None
    stop: str | Sequence[str] | None
    tools: Sequence[Mapping[str, Any] | inference_pb2.Tool] | None
    tool_choice: str | None
    logprobs: int | None
    frequency_penalty: float | None
    presence_penalty: float | None
    run: str


class JobOptions(TypedDict, total=False):
    """The keyword arguments of `submit_job`."""

    model: str | None
    deadline: Seconds | None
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
    if isinstance(fields.get("deadline"), int | float):
        fields["deadline"] = timedelta(seconds=fields["deadline"])
    for name in ("stop", "input"):
        if isinstance(fields.get(name), str):
            fields[name] = [fields[name]]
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


def _json(value: dict[str, Any]) -> str:
    return json.dumps(value, allow_nan=False, default=MessageToDict)


def check_timeout(timeout: float | None) -> float | None:
    if not (timeout is None or (isinstance(timeout, int | float) and math.isfinite(timeout))):
        raise ValueError(f"timeout cannot be {reprlib.repr(timeout)}: give seconds, or None")
    return timeout


def generate_request(
    messages: Messages | None, options: GenerateOptions
) -> inference_pb2.GenerateRequest:
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    return build(inference_pb2.GenerateRequest, messages=messages, **options)


def embed_request(
    texts: str | Sequence[str], options: RoutingOptions
) -> inference_pb2.EmbedRequest:
    return build(inference_pb2.EmbedRequest, input=texts, **options)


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
