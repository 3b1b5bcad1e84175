"""The asyncio client. `make stubs` generates the blocking client from this file."""

import asyncio
import json
import os
import tempfile
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Sequence
from contextlib import ExitStack, asynccontextmanager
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
from crossdock.estimate import Estimate, estimate_of
from crossdock.v1 import admin_pb2, admin_pb2_grpc, inference_pb2_grpc, jobs_pb2, jobs_pb2_grpc
from crossdock.v1 import inference_pb2 as pb
from crossdock.v1.inference_pb2 import (
    EmbedResponse,
    GenerateResponse,
    RerankResponse,
    TokenizeResponse,
)
from crossdock.v1.jobs_pb2 import Job, JobRequest

if TYPE_CHECKING:
    import pyarrow

_Reply = TypeVar("_Reply")


class AsyncClient:
    """A client of a router's gRPC API. A failed call raises `CrossdockError`.

    The arguments default to CROSSDOCK_SERVER, CROSSDOCK_API_KEY and CROSSDOCK_CA_FILE.
    Create it inside a running event loop.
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
            grpc.aio.secure_channel(to.address, to.credentials, CHANNEL_OPTIONS)
            if to.credentials
            else grpc.aio.insecure_channel(to.address, CHANNEL_OPTIONS)
        )
        self._inference = inference_pb2_grpc.InferenceStub(self._channel)
        self._jobs = jobs_pb2_grpc.JobsStub(self._channel)
        self.admin = admin_pb2_grpc.AdminStub(self._channel)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._channel.close(grace=None)

    async def call(
        self,
        method: Callable[..., Awaitable[_Reply]],
        request: object,
        timeout: float | None = None,
    ) -> _Reply:
        """Calls a method such as `client.admin.GetReport` with this client's key."""
        with self._connection.errors():
            return await method(
                request, metadata=self._connection.metadata, timeout=check_timeout(timeout)
            )

    async def call_stream(
        self,
        method: Callable[..., AsyncIterable[_Reply]],
        request: object,
        timeout: float | None = None,
    ) -> AsyncIterator[_Reply]:
        """Calls a method that streams its replies. Closing the iterator cancels the call."""
        stream: Any = method(
            request, metadata=self._connection.metadata, timeout=check_timeout(timeout)
        )
        try:
            with self._connection.errors():
                async for reply in stream:
                    yield reply
        finally:
            stream.cancel()

    async def generate(
        self,
        messages: Messages | None = None,
        *,
        timeout: float | None = None,
        **options: Unpack[GenerateOptions],
    ) -> GenerateResponse:
        """One answer. `messages` may be a user's text; use `prompt=` for a raw completion."""
        request = build(pb.GenerateRequest, messages=messages, **options)
        return await self.call(self._inference.Generate, request, timeout)

    def stream_generate(
        self,
        messages: Messages | None = None,
        *,
        timeout: float | None = None,
        **options: Unpack[GenerateOptions],
    ) -> AsyncIterator[GenerateResponse]:
        request = build(pb.GenerateRequest, messages=messages, **options)
        return self.call_stream(self._inference.StreamGenerate, request, timeout)

    async def embed(
        self,
        texts: _requests.Prompts,
        *,
        timeout: float | None = None,
        **options: Unpack[RoutingOptions],
    ) -> EmbedResponse:
        request = build(pb.EmbedRequest, input=texts, **options)
        return await self.call(self._inference.Embed, request, timeout)

    async def rerank(
        self,
        query: str,
        documents: Sequence[str],
        *,
        top_n: int | None = None,
        timeout: float | None = None,
        **options: Unpack[RoutingOptions],
    ) -> RerankResponse:
        request = build(pb.RerankRequest, query=query, documents=documents, top_n=top_n, **options)
        return await self.call(self._inference.Rerank, request, timeout)

    async def tokenize(
        self,
        messages: Messages | None = None,
        *,
        prompt: str | None = None,
        tools: _requests.Tools | None = None,
        timeout: float | None = None,
        **options: Unpack[RoutingOptions],
    ) -> TokenizeResponse:
        """The tokens that `generate` would send to the model, given the same arguments."""
        request = build(
            pb.TokenizeRequest, messages=messages, prompt=prompt, tools=tools, **options
        )
        return await self.call(self._inference.Tokenize, request, timeout)

    async def list_models(self) -> list[pb.Model]:
        return list((await self.call(self._inference.ListModels, pb.ListModelsRequest())).models)

    async def submit_job(self, file: JobFile, **options: Unpack[JobOptions]) -> Job:
        """Submits a job from a path, a pattern, a bucket's URL, bytes, a file or a table."""
        asked = _requests.job_options(options)
        with ExitStack() as cleanup:
            source = await asyncio.to_thread(cleanup.enter_context, open_source(file, options))
            with _requests.submit_requests(source, asked) as sent:
                return _requests.with_warnings(await self.call(self._jobs.SubmitJob, sent), source)

    async def get_job(self, job_id: str) -> Job:
        return await self.call(self._jobs.GetJob, build(JobRequest, id=job_id))

    def watch_job(self, job_id: str, *, timeout: float | None = None) -> AsyncIterator[Job]:
        return self.call_stream(self._jobs.WatchJob, build(JobRequest, id=job_id), timeout)

    async def wait_for_job(self, job_id: str, *, timeout: float | None = None) -> Job:
        async for job in self.watch_job(job_id, timeout=timeout):
            last = job
        return last

    async def estimate_job(self, job_id: str, *, timeout: float | None = None) -> Estimate:
        """Waits for a job that was submitted with `sample=`, and estimates its whole file."""
        if not (await self.get_job(job_id)).sampled_from:
            raise ValueError(f"{job_id} is no sample. Submit the file with sample=N.")
        job = await self.wait_for_job(job_id, timeout=timeout)
        return estimate_of(job, [line async for line in self.result_lines(job.id)])

    async def list_jobs(self) -> AsyncIterator[Job]:
        """Every job, newest first, fetched a page at a time."""
        request = jobs_pb2.ListJobsRequest(limit=100)
        while True:
            page = await self.call(self._jobs.ListJobs, request)
            for job in page.jobs:
                yield job
            if not page.has_more:
                return
            request.after = page.jobs[-1].id

    async def cancel_job(self, job_id: str) -> Job:
        return await self.call(self._jobs.CancelJob, build(JobRequest, id=job_id))

    async def pause_job(self, job_id: str) -> Job:
        return await self.call(self._jobs.PauseJob, build(JobRequest, id=job_id))

    async def resume_job(self, job_id: str) -> Job:
        return await self.call(self._jobs.ResumeJob, build(JobRequest, id=job_id))

    async def retry_job(self, job_id: str, *, deadline: _requests.Deadline | None = None) -> Job:
        request = build(jobs_pb2.RetryJobRequest, id=job_id, deadline=deadline)
        return await self.call(self._jobs.RetryJob, request)

    async def update_job(
        self,
        job_id: str,
        *,
        deadline: _requests.Deadline | None = None,
        max_usd: float | None = None,
    ) -> Job:
        request = build(jobs_pb2.UpdateJobRequest, id=job_id, deadline=deadline, max_usd=max_usd)
        return await self.call(self._jobs.UpdateJob, request)

    async def result_lines(self, job_id: str) -> AsyncIterator[str]:
        """The job's results as JSON text, in input order."""
        async for results in self.call_stream(
            self._jobs.StreamResults, build(JobRequest, id=job_id)
        ):
            for line in results.lines:
                yield line

    async def results(self, job_id: str) -> AsyncIterator[dict[str, Any]]:
        async for line in self.result_lines(job_id):
            yield json.loads(line)

    async def results_table(self, job_id: str, *, spread: bool = False) -> "pyarrow.Table":
        """The input's columns, then the answer's. `spread` adds a schema's properties."""
        async with self.result_batches(job_id, spread=spread) as reader:
            return await asyncio.to_thread(reader.read_all)

    @asynccontextmanager
    async def result_batches(
        self, job_id: str, *, spread: bool = False
    ) -> AsyncIterator["pyarrow.RecordBatchReader"]:
        """A reader of `results_table` that needs little memory. It reads from a temporary file."""
        results = with_arrow("results")
        with (
            tempfile.NamedTemporaryFile() as table,
            tempfile.TemporaryFile("w+", encoding="utf-8", newline="\n") as lines,
        ):
            pieces = self.call_stream(self._jobs.StreamTable, build(JobRequest, id=job_id))
            header = (await anext(pieces)).header
            async for piece in pieces:
                table.write(piece.chunk)
            table.flush()
            async for line in self.result_lines(job_id):
                lines.write(f"{line}\n")
            lines.seek(0)
            yield await asyncio.to_thread(
                results.result_reader, header, Path(table.name), lines, spread
            )

    async def list_pools(self) -> list[admin_pb2.Pool]:
        return list((await self.call(self.admin.ListPools, admin_pb2.ListPoolsRequest())).pools)
