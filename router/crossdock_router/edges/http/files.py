"""OpenAI's Files routes."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from crossdock_router import limits
from crossdock_router.edges.http.multipart import Form
from crossdock_router.edges.http.routes import ApiRequest, ApiRoute, page
from crossdock_router.errors import invalid
from crossdock_router.jobs.service import Jobs
from crossdock_router.jobs.storage.files import File, Files, file_id
from crossdock_router.jobs.storage.results import Results, reading_bytes
from crossdock_router.jobs.storage.spool import Spool
from crossdock_router.store import clock, keys
from crossdock_router.store.pairing import Pairing

_LISTED_FILE_BYTES = 2048


def _file_object(file: File) -> dict[str, Any]:
    return {
        "id": f"file-{file.id}",
        "object": "file",
        "bytes": file.size,
        "created_at": int(file.created_at),
        "expires_at": file.expires_at and int(file.expires_at),
        "filename": file.filename,
        "purpose": file.purpose,
        "status": "processed",
    }


@dataclass(eq=False)
class FileRoutes:
    """The handlers of `/v1/files`."""

    _files: Files
    _spool: Spool
    _jobs: Jobs
    _results: Results
    _pairing: Pairing

    def routes(self) -> Iterator[ApiRoute]:
        yield ApiRoute("POST", "/v1/files", self._create)
        yield ApiRoute("GET", "/v1/files", self._list)
        yield ApiRoute("GET", "/v1/files/{}", self._retrieve)
        yield ApiRoute("DELETE", "/v1/files/{}", self._delete)
        yield ApiRoute("GET", "/v1/files/{}/content", self._content)

    async def _create(self, request: ApiRequest) -> None:
        form = Form(request.http)
        await self._pairing.check()
        async with self._spool.receive(form.file(), request.caller.tenant) as upload:
            if form.fields.get("purpose") != "batch":
                raise invalid("Files here are job files, so `purpose` must be 'batch'.", "purpose")
            life, now = form.fields.get("expires_after[seconds]", ""), clock.now()
            if life and not (life.isascii() and life.isdigit() and len(life) < 10):
                raise invalid("expires_after.seconds must be a whole number.", "expires_after")
            file = File(
                id=keys.new_id(),
                tenant=request.caller.tenant,
                created_at=now,
                filename=(form.filename or "")[: limits.NAME_CHARS],
                purpose="batch",
                size=upload.size,
                expires_at=now + int(life) if life else None,
            )
            file = await self._files.store(file, upload)
            request.http.respond_json(_file_object(file))

    async def _list(self, request: ApiRequest) -> None:
        query, limit, now = request.http.query, request.limit(10_000, 10_000), clock.now()
        after = file_id(query["after"]) if "after" in query else None
        found = []
        async for file in self._files.each(request.caller, after, request.is_newest_first):
            has_expired = file.expires_at is not None and file.expires_at < now
            if query.get("purpose", file.purpose) == file.purpose and not has_expired:
                request.hold.add_reply(_LISTED_FILE_BYTES)
                found.append(_file_object(file))
            if len(found) > limit:
                break
        request.http.respond_json(page(found[:limit], len(found) > limit))

    async def _retrieve(self, request: ApiRequest) -> None:
        file = await self._files.get(request.caller, request.argument)
        request.http.respond_json(_file_object(file))

    async def _delete(self, request: ApiRequest) -> None:
        file = await self._files.get(request.caller, request.argument)
        await self._files.delete(file)
        request.http.respond_json({"id": f"file-{file.id}", "object": "file", "deleted": True})

    async def _content(self, request: ApiRequest) -> None:
        file = await self._files.get(request.caller, request.argument)
        if file.job:
            job = await self._jobs.get(request.caller, file.job)
            request.hold.add_reply(reading_bytes(job))
            content = self._results.content(job, file)
        else:
            request.hold.add_reply(2 * min(file.size, limits.MIB))
            content = self._files.content(file)
        request.http.response_headers += "x-content-type-options: nosniff\r\n"
        await request.http.send_all(content, "application/octet-stream", request.hold)
