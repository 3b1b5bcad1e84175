"""Callers that check every reply."""

import asyncio
import itertools
import json
import time
from collections.abc import Awaitable, Callable

import httptools

from benchmarks.gateway.echo_engine import MODEL

KEY = "sk-benchmark-0123456789abcdef"
CONNECTIONS = 32
BLANK = "@" * 16
_NOTES = "The harbour pilot repaired a brass lamp before dawn, and sold it on market day. " * 11
_tickets = itertools.count(10**8)

Call = Callable[[], Awaitable[None]]


def new_ticket() -> str:
    return f"ticket-{next(_tickets)}"


def messages(ticket: str) -> list[dict[str, str]]:
    """About 1 KB. The ticket comes first, so no two prompts share a prefix."""
    return [{"role": "system", "content": f"{ticket}."}, {"role": "user", "content": _NOTES}]


class HttpCaller(asyncio.Protocol):
    """One kept-alive connection. Each call has a new ticket in the place of every `BLANK`."""

    @classmethod
    def of_chat(cls, tokens: int = 0, **more: object) -> "HttpCaller":
        """With `tokens`, its calls are streams of that many chunks.

        A rule reads `x-team`. Each call has its own value.
        """
        fields = {"max_tokens": tokens or 41, "stream": bool(tokens), "temperature": 0.7}
        body = json.dumps({"model": MODEL, "messages": messages(BLANK)} | fields | more)
        team = BLANK
        return cls(body.encode(), f"x-team: {team}\r\n", tokens - 1 if tokens else 40)

    def __init__(self, body: bytes, headers: str, words: int) -> None:
        head = (
            f"POST /v1/chat/completions HTTP/1.1\r\nhost: 127.0.0.1\r\naccept: */*\r\n"
            f"user-agent: benchmark\r\nauthorization: Bearer {KEY}\r\n{headers}"
            f"content-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n"
        )
        self._around_tickets = (head.encode() + body).split(BLANK.encode())
        self._words = words
        self._pieces: list[bytes] = []
        self.on_body = self._pieces.append
        self._parser = httptools.HttpResponseParser(self)
        self._done: asyncio.Future[None] | None = None

    async def connect(self, port: int) -> "HttpCaller":
        await asyncio.get_running_loop().create_connection(lambda: self, "127.0.0.1", port)
        return self

    async def call(self) -> None:
        ticket = new_ticket().encode()
        self._done = asyncio.get_running_loop().create_future()
        self.transport.write(ticket.join(self._around_tickets))
        await self._done
        reply, status = b"".join(self._pieces), self._parser.get_status_code()
        self._pieces.clear()
        whole = ticket in reply and reply.count(b" word") == self._words and b'"stop"' in reply
        if status != 200 or not whole:
            raise RuntimeError(f"Wrong reply to {ticket.decode()}: {status} {reply[-400:]!r}")

    def connection_made(self, transport) -> None:
        self.transport = transport

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_message_complete(self) -> None:
        self._done.set_result(None)

    def connection_lost(self, exc) -> None:
        if self._done is not None and not self._done.done():
            self._done.set_exception(ConnectionError("The gateway hung up."))


async def keep_calling(calls: list[Call], seconds: float) -> list[float]:
    """Repeats each call, all side by side. Returns how long each one took."""
    stop_at, took = time.perf_counter() + seconds, []

    async def repeat(call: Call) -> None:
        while (started := time.perf_counter()) < stop_at:
            await call()
            took.append(time.perf_counter() - started)

    await asyncio.gather(*map(repeat, calls))
    return took


async def call_over_http(
    port: int, seconds: float, connections: int = CONNECTIONS, **options: object
) -> list[float]:
    callers = [await HttpCaller.of_chat(**options).connect(port) for _ in range(connections)]
    try:
        return await keep_calling([caller.call for caller in callers], seconds)
    finally:
        for caller in callers:
            caller.transport.close()
