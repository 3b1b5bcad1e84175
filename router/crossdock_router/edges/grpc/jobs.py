"""The Jobs service."""

import math
from collections.abc import AsyncIterator
from dataclasses import dataclass

from crossdock.v1 import jobs_pb2 as pb
from crossdock.v1 import jobs_pb2_grpc
from crossdock_router import limits
from crossdock_router.calls.bodies import check_labels
from crossdock_router.calls.hints import Hints, check_revision_name, read_hints, seconds_until
from crossdock_router.edges.grpc.calls import ADMITTED, HOLD, Context, caller, method, seconds_of
from crossdock_router.errors import invalid
from crossdock_router.jobs.intake.submitter import JobSpec, Submitter
from crossdock_router.jobs.run.dispatcher import Dispatcher
from crossdock_router.jobs.service import Jobs
from crossdock_router.jobs.storage.records import Job, Reading
from crossdock_router.jobs.storage.results import Results, reading_bytes
from crossdock_router.jobs.views import job_message
from crossdock_router.limits import MIB

_RESULT_BYTES_PER_MESSAGE = limits.MIB


def _deadline_of(request: pb.JobOptions | pb.RetryJobRequest | pb.UpdateJobRequest) -> float | None:
    if not request.HasField("deadline_at"):
        return seconds_of(request, "deadline")
    if request.HasField("deadline"):
        raise invalid("Give deadline or deadline_at, not both.", "deadline_at")
    return seconds_until(request.deadline_at, "The deadline")


def _spec(tenant: str, options: pb.JobOptions, headers: dict[str, str]) -> JobSpec:
    if not math.isfinite(options.temperature) or options.max_tokens < 0:
        raise invalid("temperature must be a finite number, and max_tokens not negative.")
    given = {field.name: value for field, value in options.ListFields()}
    from_headers = read_hints(headers)
    return JobSpec(
        tenant,
        Hints(
            pool=options.pool or None,
            labels=check_labels(options.labels, "labels"),
            eval=options.eval,
            deadline=_deadline_of(options),
            resume=from_headers.resume and given.get("resume", True),
            revision=check_revision_name(options.revision) or from_headers.revision,
        ),
        Reading(**{name: given[name] for name in Reading.__struct_fields__ if name in given}),
        options.filename,
        options.idempotency_key,
        options.dry_run,
        table_bytes=options.table_bytes,
        headers=headers,
        reuse=options.reuse,
        max_usd=given.get("max_usd"),
    )


@dataclass(eq=False)
class JobsService(jobs_pb2_grpc.JobsServicer):
    """Implements `crossdock.v1.Jobs`."""

    _jobs: Jobs
    _submitter: Submitter
    _results: Results
    _dispatcher: Dispatcher

    @method
    async def SubmitJob(
        self, requests: AsyncIterator[pb.SubmitJobRequest], context: Context
    ) -> pb.Job:
        messages = aiter(requests)
        first = await anext(messages, pb.SubmitJobRequest())

        async def chunks() -> AsyncIterator[bytes]:
            yield first.chunk
            async for message in messages:
                yield message.chunk

        spec = _spec(caller().tenant, first.options, ADMITTED.get()[1])
        spec = await self._jobs.with_source(spec)
        reply = self._message(await self._submitter.submit(spec, chunks()))
        if spec.dry_run:
            reply.id, reply.status, reply.batch_json = "", "checked", ""
        return reply

    @method
    async def GetJob(self, request: pb.JobRequest, context: Context) -> pb.Job:
        return self._message(await self._jobs.get(caller(), request.id))

    @method
    async def WatchJob(self, request: pb.JobRequest, context: Context) -> None:
        last = None
        async for job in self._jobs.watch(caller(), request.id):
            if (message := self._message(job)) != last:
                await context.write(last := message)

    @method
    async def ListJobs(self, request: pb.ListJobsRequest, context: Context) -> pb.ListJobsResponse:
        if not 0 <= request.limit <= 100:
            raise invalid("limit must be from 1 to 100.", "limit")
        jobs, has_more = await self._jobs.page(caller(), request.after, request.limit or 20)
        return pb.ListJobsResponse(jobs=map(self._message, jobs), has_more=has_more)

    @method
    async def CancelJob(self, request: pb.JobRequest, context: Context) -> pb.Job:
        return self._message(await self._jobs.cancel(caller(), request.id))

    @method
    async def PauseJob(self, request: pb.JobRequest, context: Context) -> pb.Job:
        return self._message(await self._jobs.pause(caller(), request.id, True))

    @method
    async def ResumeJob(self, request: pb.JobRequest, context: Context) -> pb.Job:
        return self._message(await self._jobs.pause(caller(), request.id, False))

    @method
    async def UpdateJob(self, request: pb.UpdateJobRequest, context: Context) -> pb.Job:
        max_usd = request.max_usd if request.HasField("max_usd") else None
        job = await self._jobs.update(caller(), request.id, _deadline_of(request), max_usd)
        return self._message(job)

    @method
    async def RetryJob(self, request: pb.RetryJobRequest, context: Context) -> pb.Job:
        return self._message(await self._jobs.retry(caller(), request.id, _deadline_of(request)))

    @method
    async def StreamResults(self, request: pb.JobRequest, context: Context) -> None:
        job = await self._jobs.get(caller(), request.id)
        HOLD.get().add_reply(reading_bytes(job))
        lines: list[str] = []
        size = 0
        async for results in self._results.read(job):
            for result in results:
                if lines and size + len(result.text) > _RESULT_BYTES_PER_MESSAGE:
                    await context.write(pb.Results(lines=lines))
                    lines, size = [], 0
                lines.append(result.text.decode(errors="replace"))
                size += len(result.text)
        if lines:
            await context.write(pb.Results(lines=lines))

    @method
    async def StreamTable(self, request: pb.JobRequest, context: Context) -> None:
        job = await self._jobs.get(caller(), request.id)
        header = pb.TableHeader(body_json=job.submission.reading.body_json)
        if plan := job.plan:
            header.format = plan.table_format
            header.routes.extend(dict.fromkeys(part.route for part in plan.parts))
            header.single_inputs = all(part.single_inputs for part in plan.parts)
            if plan.sample and plan.table_format == "parquet":
                header.rows.extend(plan.sample.rows)
        HOLD.get().add_reply(3 * min(plan.table_bytes if plan else 0, MIB))
        await context.write(pb.TablePiece(header=header))
        async for chunk in self._jobs.table(job):
            await context.write(pb.TablePiece(chunk=chunk))

    def _message(self, job: Job) -> pb.Job:
        return job_message(job, self._dispatcher.forecast(job.id))
