"""Responses with `background: true`. Each is a job of one line."""

from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

import msgspec

from crossdock_backends.routes import PATHS
from crossdock_policies.classify import Decision
from crossdock_router.calls.request import Request
from crossdock_router.calls.responses.fields import input_items
from crossdock_router.calls.responses.item_ids import located_response
from crossdock_router.calls.responses.records import Stored
from crossdock_router.calls.responses.stored import Reserve
from crossdock_router.edges.http.exchange import HttpExchange
from crossdock_router.edges.http.routes import ApiRequest
from crossdock_router.errors import RouterError, invalid
from crossdock_router.jobs.intake.submitter import JobSpec, Submitter
from crossdock_router.jobs.service import Jobs
from crossdock_router.jobs.storage.inputs import Input
from crossdock_router.jobs.storage.records import Job, Reading
from crossdock_router.jobs.storage.results import Results, reading_bytes
from crossdock_router.jobs.upkeep.retention import Retention
from crossdock_router.policy.tenants import Caller
from crossdock_router.store import keys
from crossdock_router.store.blobs import Blobs


@dataclass(eq=False)
class BackgroundResponses:
    """Creates, reads, cancels and deletes background responses."""

    _jobs: Jobs
    _submitter: Submitter
    _results: Results
    _retention: Retention
    _blobs: Blobs

    async def create(
        self, http: HttpExchange, call: Request, decision: Decision, previous_id: str | None
    ) -> None:
        if call.stream:
            raise invalid("A background response cannot stream here; poll it instead.", "stream")

        async def line() -> AsyncIterator[bytes]:
            body = msgspec.Raw(call.body.replace(b"\n", b" ").replace(b"\r", b" "))
            yield msgspec.json.encode({"custom_id": "1", "url": PATHS["responses"], "body": body})

        hints = msgspec.structs.replace(call.hints, labels=dict(call.labels), eval=decision.eval)
        spec = JobSpec(
            call.tenant,
            hints,
            Reading(model=call.fields.model or call.model),
            filename="The request",
            idempotency_key=call.headers.get("idempotency-key", ""),
            kind="response",
            previous_response=previous_id,
            headers=call.headers,
        )
        job = await self._submitter.submit(spec, line())
        http.response_headers += "x-crossdock-lane: batch\r\nx-crossdock-rule: job\r\n"
        http.respond_json(await self._response(job))

    async def retrieve(self, request: ApiRequest) -> None:
        job = await self._job(request.caller, request.argument)
        request.hold.add_reply(reading_bytes(job))
        request.http.respond_json(await self._response(job))

    async def cancel(self, request: ApiRequest) -> None:
        job = await self._jobs.cancel(request.caller, request.argument, "response")
        request.hold.add_reply(reading_bytes(job))
        request.http.respond_json(await self._response(job))

    async def find(self, caller: Caller, response_id: str, reserve: Reserve) -> Stored:
        job = await self._job(caller, response_id)
        reserve(job.stored_bytes, 0)
        (line,) = await Input(self._blobs, job).lines(0)
        given = input_items(msgspec.json.decode(line.body))
        return Stored(await self._response(job), given, job.public_id)

    async def delete(self, caller: Caller, response_id: str) -> None:
        job = await self._jobs.get(caller, response_id, "response")
        if job.end is None:
            raise RouterError("conflict", f"{job.public_id} has not ended; wait or cancel it.")
        await self._retention.delete_job(job)

    async def _job(self, caller: Caller, response_id: str) -> Job:
        job = await self._jobs.get(caller, response_id, "response")
        if job.end and await self._blobs.get(keys.job_manifest(job.id)) is None:
            await self._retention.delete_job(job)  # Redis has gone back to before its deletion.
            return await self._jobs.get(caller, response_id, "response")
        return job

    async def _response(self, job: Job) -> dict[str, Any]:
        response: dict[str, Any] = {
            "object": "response",
            "created_at": int(job.submission.created_at),
            "model": job.submission.reading.model,
            "status": "in_progress" if job.leased or not job.lines_left else "queued",
            "error": None,
            "output": [],
            "metadata": job.submission.labels,
            "parallel_tool_calls": True,
            "tool_choice": "auto",
            "tools": [],
        }
        if job.status in ("cancelling", "cancelled"):
            response["status"] = "cancelled"
        elif job.end:
            async for results in self._results.read(job):
                line = msgspec.json.decode(results[0].text)
                if results[0].ok:
                    response |= line["response"]["body"]
                else:
                    bad = line["response"] and line["response"]["status_code"] < 500
                    # OpenAI's type allows only its own codes here, so the engine's goes with ours.
                    line["crossdock"]["error_code"] = line["error"]["code"]
                    error = line["error"] | {"code": "invalid_prompt" if bad else "server_error"}
                    response |= {"status": "failed", "error": error}
                response["crossdock"] = line["crossdock"]
        previous = {"previous_response_id": job.submission.previous_response}
        return located_response(response | previous | {"id": job.public_id, "background": True})
