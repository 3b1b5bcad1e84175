"""Checks that a line's answer matches the schema that the line asked for."""

import asyncio
import contextlib
import sys
from asyncio.subprocess import PIPE
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from crossdock._tables.answers import as_text, choices_of, schema_of
from crossdock_router.background import Alarm, Background
from crossdock_router.jobs.run import schema_process
from crossdock_router.jobs.run.schema_process import MISMATCH, UNCHECKED

_IDLE_SECONDS = 10.0


class Verdict(NamedTuple):
    """How an answer fared against its schema. The code is empty if it matched."""

    code: str = ""
    message: str = ""


_Orders = deque[tuple[bytes, asyncio.Future[Verdict]]]
_TOO_COSTLY = Verdict(UNCHECKED, "Checking the answer took too long; simplify its schema.")


@dataclass(eq=False)
class Schemas:
    """Gives each tenant a checking process, so that a costly schema delays no other tenant."""

    _background: Background
    _tenants: dict[str, tuple[_Orders, Alarm]] = field(default_factory=dict)

    async def check(self, tenant: str, request: bytes, answer: bytes) -> Verdict | None:
        """Returns None if no schema applies, as when the model only calls a tool."""
        asked = msgspec.json.decode(request)
        schema = schema_of(asked)
        if schema is None or asked.get("echo"):
            return None
        choices = [c for c in choices_of(msgspec.json.decode(answer)) if "tool_calls" not in c]
        if not choices:
            return None
        if refusal := next((c["refusal"] for c in choices if "refusal" in c), None):
            return Verdict("refusal", str(refusal))
        texts = [as_text(choice.get("content")) or "" for choice in choices]
        verdict = await self._ask(tenant, msgspec.json.encode([as_text(schema), texts]) + b"\n")
        if verdict.code == MISMATCH and any(c.get("finish_reason") == "length" for c in choices):
            return Verdict(MISMATCH, f"{verdict.message} It was cut short; raise max_tokens.")
        return verdict

    def _ask(self, tenant: str, order: bytes) -> asyncio.Future[Verdict]:
        if tenant not in self._tenants:
            self._tenants[tenant] = deque(), Alarm()
            self._background.start(self._serve(tenant))
        orders, alarm = self._tenants[tenant]
        orders.append((order, future := asyncio.get_running_loop().create_future()))
        alarm.ring()
        return future

    async def _serve(self, tenant: str) -> None:
        orders, alarm = self._tenants[tenant]
        try:
            while orders:
                try:
                    await _run_process(orders, alarm)
                except OSError as error:
                    _settle(orders, Verdict(UNCHECKED, f"The check could not start: {error}."))
        finally:
            del self._tenants[tenant]


async def _run_process(orders: _Orders, alarm: Alarm) -> None:
    """Runs one process, until it is idle or an order ends it."""
    # With a session of its own, the process outlasts a Ctrl-C while the router drains.
    process = await asyncio.create_subprocess_exec(
        sys.executable,
        "-P",
        schema_process.__file__,
        stdin=PIPE,
        stdout=PIPE,
        start_new_session=True,
    )
    assert process.stdin and process.stdout
    try:
        while orders and not process.stdin.is_closing():
            process.stdin.write(b"".join(order for order, _ in orders))
            for _ in range(len(orders)):
                if not (reply := await process.stdout.readline()):
                    _settle(orders, _TOO_COSTLY)
                    return
                _settle(orders, Verdict(*msgspec.json.decode(reply) or ()))
            # The first sleep may end at once, on a ring for orders that are now settled.
            for _ in range(2):
                if not orders:
                    await alarm.sleep(_IDLE_SECONDS)
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.wait()


def _settle(orders: _Orders, verdict: Verdict) -> None:
    _, future = orders.popleft()
    if not future.cancelled():
        future.set_result(verdict)
