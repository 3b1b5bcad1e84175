"""Finds a call by its id, whether it has ended or is still running on any replica.

Running calls are not written to Redis, since few are ever looked up. The replica that is asked
posts a question there instead, and every other replica answers it.
"""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass

import msgspec

from crossdock_router.calls.running import RunningCalls
from crossdock_router.errors import StoreUnavailable
from crossdock_router.fleet.replicas import Replicas
from crossdock_router.store import keys
from crossdock_router.store.redis import Redis, Script, pairs
from crossdock_router.telemetry.completion import Completion
from crossdock_router.telemetry.traffic import Traffic

ANSWER_SECONDS = 0.3
_WAIT_SECONDS = 1.2
"""A replica that has just died, or runs an earlier release, never answers."""
_POLL_SECONDS = 0.05
_KEEP_SECONDS = 5
_MAX_RUNNING = 100
_SAME_CALL_SECONDS = 0.001

_PUT = Script("""
redis.call('HSET', key.hash, arg.name, arg.value)
redis.call('EXPIRE', key.hash, arg.seconds)
""")


@dataclass(eq=False)
class CallSearch:
    """Asks the other replicas for their running calls, and answers their questions."""

    _replica: str
    _redis: Redis
    _replicas: Replicas
    _running: RunningCalls
    _traffic: Traffic

    def __post_init__(self) -> None:
        self._answered: set[str] = set()

    async def find(self, prefix: str) -> AsyncIterator[list[Completion]]:
        """Yields pages of the calls whose id starts with `prefix`: running ones, then the rest."""
        running: list[Completion] = []
        with contextlib.suppress(StoreUnavailable):  # a Redis that is full can still be read
            running += await self._ask_others(prefix) if self._replicas.others else []
        running += self._running.find(prefix, _MAX_RUNNING)
        yield sorted(running, key=lambda call: -call.at)
        # A call that has ended meanwhile is in the record too, with nearly the same time.
        began = {call.request_id: call.at for call in running}
        async for calls in self._traffic.read("all", prefix):
            yield [c for c in calls if abs(c.at - began.get(c.request_id, 0)) > _SAME_CALL_SECONDS]

    async def answer(self) -> None:
        if not self._replicas.others:
            return
        questions = pairs(await self._redis.command("HGETALL", keys.CALL_QUESTIONS))
        self._answered &= questions.keys()
        for question in questions.keys() - self._answered:
            self._answered.add(question)
            if not question.startswith(self._replica):
                found = self._running.find(questions[question].decode(), _MAX_RUNNING)
                await self._traffic.flush()  # the call may have ended a moment ago
                answer = msgspec.msgpack.encode(found)
                await self._put(keys.call_answers(question), self._replica, answer)

    async def _ask_others(self, prefix: str) -> list[Completion]:
        question, give_up_at = f"{self._replica}-{keys.new_id()}", time.monotonic() + _WAIT_SECONDS
        await self._put(keys.CALL_QUESTIONS, question, prefix.encode())
        answers: dict[str, bytes] = {}
        try:
            while self._replicas.others.keys() - answers.keys() and time.monotonic() < give_up_at:
                await asyncio.sleep(_POLL_SECONDS)
                answers = pairs(await self._redis.command("HGETALL", keys.call_answers(question)))
        finally:
            await self._redis.command("HDEL", keys.CALL_QUESTIONS, question)
        decode = msgspec.msgpack.Decoder(list[Completion]).decode
        return [call for answer in answers.values() for call in decode(answer)]

    async def _put(self, key: str, name: str, value: bytes) -> None:
        await self._redis.run(_PUT, {"hash": key}, name=name, value=value, seconds=_KEEP_SECONDS)
