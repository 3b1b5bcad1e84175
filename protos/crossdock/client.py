"""The blocking client."""

import json
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar, Unpack

import grpc

from crossdock import _requests
from crossdock._connection import CHANNEL_OPTIONS, Connection
from crossdock._requests import (
    GenerateOptions,
    JobFile,
    JobOptions,
    Messages,
    RoutingOptions,
    build,
    check_timeout,
)
from crossdock._tables.sources import open_source, with_arrow
from crossdock.v1 import admin_pb2, admin_pb2_grpc, inference_pb2_grpc, jobs_pb2, jobs_pb2_grpc
from crossdock.v1.inference_pb2 import EmbedResponse, GenerateResponse
from crossdock.v1.jobs_pb2 import Job, JobRequest

if TYPE_CHECKING:
    import pyarrow

_Reply = TypeVar("_Reply")


class Client:
    """Talks to a router. A failed call raises `CrossdockError`.

    The arguments default to CROSSDOCK_SERVER, CROSSDOCK_API_KEY and CROSSDOCK_CA_FILE.
    """

    def __init__(
        self,
        server: str | None = None,
        *,
        api_key: str | None = None,
        ca_file: str | os.PathLike[str] | None = None,
    ) -> None:
        self._connection = to = Connection(server, api_key, ca_file)
        self._channel = (
            grpc.secure_channel(to.address, to.credentials, CHANNEL_OPTIONS)
            if to.credentials
            else grpc.insecure_channel(to.address, CHANNEL_OPTIONS)
        )
        self._inference = inference_pb2_grpc.InferenceStub(self._channel)
        self._jobs = jobs_pb2_grpc.JobsStub(self._channel)
        self.admin = admin_pb2_grpc.AdminStub(self._channel)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._channel.close()

    def call(
        self, method: Callable[..., _Reply], request: object, timeout: float | None = None
    ) -> _Reply:
        """Calls a method such as `client.admin.GetReport` with this client's key."""
        with self._connection.errors():
            return method(
                request, metadata=self._connection.metadata, timeout=check_timeout(timeout)
            )

    def call_stream(
        self, method: Callable[..., Iterator[_Reply]], request: object, timeout: float | None = None
    ) -> Iterator[_Reply]:
        """Like `call`, for a method that streams. Closing the iterator cancels the call."""
        stream: Any = self.call(method, request, timeout)
        try:
            with self._connection.errors():
                yield from stream
        finally:
            stream.cancel()

    def generate(
        self,
        messages: Messages | None = None,
        *,
        timeout: float | None = None,
        **options: Unpack[GenerateOptions],
    ) -> GenerateResponse:
        """`messages` may be one user message as a string. Use `prompt=` for raw completion."""
        request = _requests.generate_request(messages, options)
        return self.call(self._inference.Generate, request, timeout)

    def stream_generate(
        self,
        messages: Messages | None = None,
        *,
        timeout: float | None = None,
        **options: Unpack[GenerateOptions],
    ) -> Iterator[GenerateResponse]:
        request = _requests.generate_request(messages, options)
        return self.call_stream(self._inference.StreamGenerate, request, timeout)

    def embed(
        self,
        texts: str | Sequence[str],
        *,
        timeout: float | None = None,
        **options: Unpack[RoutingOptions],
    ) -> EmbedResponse:
        return self.call(self._inference.Embed, _requests.embed_request(texts, options), timeout)

    def submit_job(self, file: JobFile, **options: Unpack[JobOptions]) -> Job:
        """`file` is a path, a pattern, a bucket's URL, bytes, a binary file, or a table."""
        asked = _requests.job_options(options)
        with open_source(file, options) as source, _requests.submit_requests(source, asked) as sent:
            return _requests.with_warnings(self.call(self._jobs.SubmitJob, sent), source)

    def get_job(self, job_id: str) -> Job:
        return self.call(self._jobs.GetJob, build(JobRequest, id=job_id))

    def watch_job(self, job_id: str, *, timeout: float | None = None) -> Iterator[Job]:
        return self.call_stream(self._jobs.WatchJob, build(JobRequest, id=job_id), timeout)

    def wait_for_job(self, job_id: str, *, timeout: float | None = None) -> Job:
        for job in self.watch_job(job_id, timeout=timeout):
            last = job
        return last

    def list_jobs(self) -> Iterator[Job]:
        """Every job, newest first, fetched a page at a time."""
        request = jobs_pb2.ListJobsRequest(limit=100)
        while True:
            page = self.call(self._jobs.ListJobs, request)
            yield from page.jobs
            if not page.has_more:
                return
            request.after = page.jobs[-1].id

    def cancel_job(self, job_id: str) -> Job:
        return self.call(self._jobs.CancelJob, build(JobRequest, id=job_id))

    def pause_job(self, job_id: str) -> Job:
        return self.call(self._jobs.PauseJob, build(JobRequest, id=job_id))

    def resume_job(self, job_id: str) -> Job:
        return self.call(self._jobs.ResumeJob, build(JobRequest, id=job_id))

    def retry_job(self, job_id: str, *, deadline: _requests.Seconds | None = None) -> Job:
        request = build(jobs_pb2.RetryJobRequest, id=job_id, deadline=deadline)
        return self.call(self._jobs.RetryJob, request)

    def update_job(self, job_id: str, *, deadline: _requests.Seconds) -> Job:
        request = build(jobs_pb2.UpdateJobRequest, id=job_id, deadline=deadline)
        return self.call(self._jobs.UpdateJob, request)

    def result_lines(self, job_id: str) -> Iterator[str]:
        """The job's results as JSON text, in input order."""
        for results in self.call_stream(self._jobs.StreamResults, build(JobRequest, id=job_id)):
            yield from results.lines

    def results(self, job_id: str) -> Iterator[dict[str, Any]]:
        return map(json.loads, self.result_lines(job_id))

    def results_table(self, job_id: str, *, spread: bool = False) -> "pyarrow.Table":
        """The input's columns, then the answer's. `spread` adds a schema's properties."""
        with self.result_batches(job_id, spread=spread) as reader:
            return reader.read_all()

    @contextmanager
    def result_batches(
        self, job_id: str, *, spread: bool = False
    ) -> Iterator["pyarrow.RecordBatchReader"]:
        """The same table, in little memory."""
        results = with_arrow("results")
        with tempfile.NamedTemporaryFile() as table:
            pieces = self.call_stream(self._jobs.StreamTable, build(JobRequest, id=job_id))
            header = next(pieces).header
            table.writelines(piece.chunk for piece in pieces)
            table.flush()
            yield results.result_reader(header, Path(table.name), self.result_lines(job_id), spread)

    def list_pools(self) -> list[admin_pb2.Pool]:
        return list(self.call(self.admin.ListPools, admin_pb2.ListPoolsRequest()).pools)
