"""Turns the clients' arguments into protobuf requests."""

import io
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path
from typing import IO, Any, Literal, TypedDict

from crossdock.v1 import inference_pb2, jobs_pb2

Seconds = float | timedelta
Messages = str | Sequence[Mapping[str, Any] | inference_pb2.Message]
JobFile = str | os.PathLike[str] | bytes | IO[bytes]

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


def duration(value: Seconds | None) -> Any:
    """Protobuf takes a timedelta for a Duration, though its type stubs do not say so."""
    return timedelta(seconds=value) if isinstance(value, int | float) else value


def _fields(options: Mapping[str, Any]) -> dict[str, Any]:
    fields = {name: value for name, value in options.items() if value is not None}
    if "lane" in fields:
        if fields["lane"] not in _LANES:
            raise ValueError(f"lane is 'interactive' or 'batch', not {fields['lane']!r}")
        fields["lane"] = _LANES[fields["lane"]]
    if "deadline" in fields:
        fields["deadline"] = duration(fields["deadline"])
    if isinstance(fields.get("stop"), str):
        fields["stop"] = [fields["stop"]]
    return fields


def generate_request(
    messages: Messages | None, options: GenerateOptions
) -> inference_pb2.GenerateRequest:
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    return inference_pb2.GenerateRequest(**_fields({**options, "messages": messages}))


def embed_request(
    texts: str | Sequence[str], options: RoutingOptions
) -> inference_pb2.EmbedRequest:
    texts = [texts] if isinstance(texts, str) else texts
    return inference_pb2.EmbedRequest(input=texts, **_fields(options))


def submit_requests(
    file: JobFile, options: JobOptions, cleanup: ExitStack
) -> Iterator[jobs_pb2.SubmitJobRequest]:
    fields = _fields(options)
    if isinstance(file, bytes):
        stream: IO[bytes] = io.BytesIO(file)
    elif isinstance(file, str | os.PathLike):
        stream = cleanup.enter_context(Path(file).open("rb"))  # noqa: SIM115
        fields.setdefault("filename", Path(file).name)
    else:
        stream = file
    first = jobs_pb2.SubmitJobRequest(
        options=jobs_pb2.JobOptions(**fields), chunk=stream.read(_CHUNK_BYTES)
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
