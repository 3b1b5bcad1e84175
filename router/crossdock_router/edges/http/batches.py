"""OpenAI's Batches routes."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec

from crossdock_backends.routes import JOB_PATHS
from crossdock_router.calls.bodies import check_labels, decode_as
from crossdock_router.calls.hints import check_revision_name, read_deadline, read_hints
from crossdock_router.edges.http.routes import ApiRequest, ApiRoute, page
from crossdock_router.errors import invalid
from crossdock_router.jobs.intake.formats import route_of
from crossdock_router.jobs.intake.submitter import JobSpec, Submitter
from crossdock_router.jobs.run.dispatcher import Dispatcher
from crossdock_router.jobs.service import Jobs
from crossdock_router.jobs.storage.files import Files
from crossdock_router.jobs.storage.records import Job, Reading
from crossdock_router.jobs.views import batch_object


class _Ours(Reading, frozen=True, kw_only=True, forbid_unknown_fields=True):
    eval: bool = False
    pool: str | None = None
    resume: bool = True
    reuse: str = ""
    revision: str = ""
    max_usd: float | None = None


class _Update(msgspec.Struct, forbid_unknown_fields=True):
    completion_window: str | None = None
    max_usd: float | None = None


class _Expiry(msgspec.Struct):
    anchor: Literal["created_at"]
    seconds: Annotated[int, msgspec.Meta(ge=3600, le=30 * 86400)]


class _Create(msgspec.Struct):
    input_file_id: str
    endpoint: str
    completion_window: str | None = None
    metadata: dict[str, Any] | None = None
    output_expires_after: _Expiry | None = None
    crossdock: _Ours = _Ours()


@dataclass(eq=False)
class BatchRoutes:
    """The handlers of `/v1/batches`."""

    _jobs: Jobs
    _submitter: Submitter
    _dispatcher: Dispatcher
    _files: Files

    def routes(self) -> Iterator[ApiRoute]:
        yield ApiRoute("POST", "/v1/batches", self._create)
        yield ApiRoute("GET", "/v1/batches", self._list)
        yield ApiRoute("GET", "/v1/batches/{}", self._retrieve)
        yield ApiRoute("POST", "/v1/batches/{}", self._update)
        yield ApiRoute("POST", "/v1/batches/{}/cancel", self._cancel)

    async def _create(self, request: ApiRequest) -> None:
        asked, headers = decode_as(_Create, await request.body(decoded=True)), request.http.headers
        route = route_of(asked.endpoint)
        if route is None:
            raise invalid(f"endpoint must be one of {', '.join(JOB_PATHS.values())}.", "endpoint")
        hints = read_hints(headers)
        hints.labels = check_labels(asked.metadata or {}, "metadata") | hints.labels
        hints.eval |= asked.crossdock.eval
        hints.resume &= asked.crossdock.resume
        hints.revision = check_revision_name(asked.crossdock.revision) or hints.revision
        hints.pool = asked.crossdock.pool or hints.pool
        if asked.completion_window and hints.deadline is None:
            hints.deadline = read_deadline(asked.completion_window, "completion_window")
        fields = {name: getattr(asked.crossdock, name) for name in Reading.__struct_fields__}
        file = await self._files.get(request.caller, asked.input_file_id)
        spec = JobSpec(
            request.caller.tenant,
            hints,
            msgspec.structs.replace(Reading(**fields), route=route),
            file.filename,
            headers.get("idempotency-key", ""),
            output_seconds=expiry.seconds if (expiry := asked.output_expires_after) else None,
            headers=headers,
            reuse=asked.crossdock.reuse,
            max_usd=asked.crossdock.max_usd,
        )
        spec = await self._jobs.with_source(spec)
        self._respond(request, await self._submitter.submit_stored(spec, file, JOB_PATHS[route]))

    async def _list(self, request: ApiRequest) -> None:
        after = request.http.query.get("after", "")
        jobs, has_more = await self._jobs.page(request.caller, after, request.limit(20, 100))
        request.http.respond_json(page([self._view(job) for job in jobs], has_more))

    async def _retrieve(self, request: ApiRequest) -> None:
        self._respond(request, await self._jobs.get(request.caller, request.argument))

    async def _update(self, request: ApiRequest) -> None:
        await self._jobs.get(request.caller, request.argument)
        asked = decode_as(_Update, await request.body(decoded=True))
        window = asked.completion_window
        deadline = read_deadline(window, "completion_window") if window else None
        job = await self._jobs.update(request.caller, request.argument, deadline, asked.max_usd)
        self._respond(request, job)

    async def _cancel(self, request: ApiRequest) -> None:
        self._respond(request, await self._jobs.cancel(request.caller, request.argument))

    def _view(self, job: Job) -> dict[str, Any]:
        return batch_object(job, self._dispatcher.forecast(job.id))

    def _respond(self, request: ApiRequest, job: Job) -> None:
        request.http.respond_json(self._view(job))
