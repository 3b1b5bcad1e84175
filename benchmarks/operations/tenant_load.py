"""What a tenant can send, as loops that run until they are cancelled. They count their statuses."""

import asyncio
import contextlib
import json
import uuid
from collections import Counter
from collections.abc import Awaitable, Callable

import aiohttp

from support.engine import MODEL
from support.stack import chat, job_file


class TenantLoad:
    """One tenant's request loops, with a count of the statuses that they got."""

    def __init__(self, session: aiohttp.ClientSession, url: str, key: str) -> None:
        self._session, self._url = session, url
        self._headers = {"authorization": f"Bearer {key}"}
        self.statuses: Counter[str] = Counter()

    async def repeat(self, send: Callable[[], Awaitable[object]], pause: float) -> None:
        while True:
            try:
                await send()
            except (aiohttp.ClientError, TimeoutError) as error:
                self.statuses[type(error).__name__] += 1
            await asyncio.sleep(pause)

    async def post(self, kind: str, path: str, headers: dict | None = None, **body: object) -> dict:
        headers = self._headers | (headers or {})
        async with self._session.post(self._url + path, headers=headers, **body) as reply:
            data = await reply.read()
        self.statuses[f"{kind} {reply.status}"] += 1
        return json.loads(data) if reply.ok and data.startswith(b"{") else {}

    async def call(self, kind: str = "call", headers: dict | None = None, **fields: object) -> None:
        await self.post(kind, "/v1/chat/completions", headers, json=chat("a b c d e", **fields))

    async def labelled_call(self) -> None:
        labels = {f"name-{uuid.uuid4().hex[:2]}": uuid.uuid4().hex for _ in range(30)}
        await self.call("labels", metadata=labels)

    async def run_call(self) -> None:
        await self.call("run", {"x-crossdock-lane": "batch", "x-crossdock-run": uuid.uuid4().hex})

    async def hang_up(self) -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self.call("hang-up", stream=True), 0.03)

    async def response(self, **fields: object) -> None:
        await self.post("response", "/v1/responses", json={"model": MODEL, "input": "a b"} | fields)

    async def upload(self, data: bytes) -> dict:
        form = aiohttp.FormData({"purpose": "batch"})
        form.add_field("file", data, filename="input.jsonl")
        return await self.post("upload", "/v1/files", data=form)

    async def job(self, lines: int) -> None:
        if file := await self.upload(job_file(["a b c"] * lines)):
            asked = {"endpoint": "/v1/chat/completions", "completion_window": "24h"}
            await self.post("job", "/v1/batches", json=asked | {"input_file_id": file["id"]})
