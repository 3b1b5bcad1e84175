"""Turns the clients' arguments into protobuf requests."""

import io
import json
import math
import os
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path
from typing import IO, Any, Literal, TypedDict, TypeVar

from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message

from crossdock.v1 import inference_pb2, jobs_pb2

Seconds = float | timedelta
Messages = str | Sequence[Mapping[str, Any] | inference_pb2.Message]
JobFile = str | os.PathLike[str] | bytes | IO[bytes]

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
    model: str | None
    lane: Literal["interactive", "batch"] | None
    labels: Mapping[str, str] | None
    pool: str | None
    deadline: Seconds | None
    eval: bool
    options: Mapping[str, Any] | None


class GenerateOptions(RoutingOptions, total=False):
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


class BadArgument(ValueError, TypeError):
    """Also a TypeError, which is what format 1's clients raised for some."""


def build(kind: type[_Request], **arguments: Any) -> _Request:
    """A request of the arguments that are not None. An error names the one at fault."""
    given = {name: value for name, value in arguments.items() if value is not None}
    try:
        return kind(**_fields(kind, given))
    except _PROTOBUFS_ERRORS:
        for name, value in given.items():
            if name not in kind.DESCRIPTOR.fields_by_name:
                raise BadArgument(f"There is no argument {name!r}.") from None
            try:
                kind(**_fields(kind, {name: value}))
            except _PROTOBUFS_ERRORS as error:
                raise BadArgument(f"{name} cannot be {reprlib.repr(value)}: {error}") from None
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
        raise BadArgument(f"timeout cannot be {reprlib.repr(timeout)}: give seconds, or None")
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


def submit_requests(
    file: JobFile, options: JobOptions, cleanup: ExitStack
) -> Iterator[jobs_pb2.SubmitJobRequest]:
    fields: dict[str, Any] = dict(options)
    if isinstance(file, bytes):
        stream: IO[bytes] = io.BytesIO(file)
    elif isinstance(file, str | os.PathLike):
        stream = cleanup.enter_context(Path(file).open("rb"))  # noqa: SIM115
        fields["filename"] = fields.get("filename") or Path(file).name
    elif hasattr(file, "read") and not isinstance(file, io.TextIOBase):
        stream = file
    else:
        raise BadArgument("file is a path, bytes, or a file opened in binary mode.")
    first = jobs_pb2.SubmitJobRequest(
        options=build(jobs_pb2.JobOptions, **fields), chunk=stream.read(_CHUNK_BYTES)
    )

    failures: list[Exception] = []

    def messages() -> Iterator[jobs_pb2.SubmitJobRequest]:
        yield first
        try:
            while chunk := stream.read(_CHUNK_BYTES):
                yield jobs_pb2.SubmitJobRequest(chunk=chunk)
        except Exception as error:
            failures.append(error)
            raise

    @cleanup.callback
    def raise_the_cause() -> None:
        # gRPC cancels the call when a read fails, but does not say why.
        if failures:
            raise failures[0]

    return messages()
