"""Joins concurrent calls to a store into one round trip."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

_MAX_BATCH = 128  # Redis serves nobody else while it runs a batch


class Batcher:
    """A queue of calls with one batch in flight. Calls that arrive meanwhile form the next batch.

    `send` returns one result for each item. If it raises, every waiting call gets that error.
    """

    def __init__(self, send: Callable[[list[Any]], Awaitable[Sequence[Any]]]) -> None:
        self._send = send
        self._waiting: list[tuple[Any, asyncio.Future[Any]]] = []
        self._sender: asyncio.Task[None] | None = None

    async def call(self, item: Any) -> Any:
        future = asyncio.get_running_loop().create_future()
        self._waiting.append((item, future))
        if self._sender is None or self._sender.done():
            self._sender = asyncio.create_task(self._send_all())
        return await future

    async def _send_all(self) -> None:
        while batch := self._waiting[:_MAX_BATCH]:
            try:
                results = await self._send([item for item, _ in batch])
            except Exception as error:
                for _, future in self._waiting:
                    if not future.done():
                        future.set_exception(error)
                self._waiting.clear()
                return
            del self._waiting[: len(batch)]
            for (_, future), result in zip(batch, results, strict=True):
                if not future.done():
                    future.set_result(result)
