"""Drives the scheduler: feeds it events, and carries out its actions."""

import asyncio
import time
from collections.abc import Iterable

from crossdock_backends.client import Exchange
from crossdock_policies.scheduler.scheduler import Scheduler
from crossdock_policies.work import Abort, Refuse, Start, Work
from crossdock_router.errors import RouterError
from crossdock_router.fleet.endpoint import Endpoint

TICK_SECONDS = 0.1

_REFUSALS = {"unknown_model": "model_not_found", "timeout": "queue_timeout"}


def refusal(reason: str, message: str, retry_after: float | None = None) -> RouterError:
    return RouterError(_REFUSALS.get(reason, reason), message, retry_after=retry_after)


class Preempted(Exception):
    """An interactive call took the slot. The work is back in the queue."""


class Claim:
    """Work's place in a queue, and then its slot. Leaving the context gives up either."""

    __slots__ = ("_slots", "_waiter", "endpoint", "error", "exchange", "tokens", "via", "work")

    def __init__(self, slots: "Slots", work: Work) -> None:
        self._slots = slots
        self._waiter: asyncio.Future[None] | None = None
        self.work = work
        self.endpoint: Endpoint | None = None
        self.via = ""
        self.exchange: Exchange | None = None
        self.error: RouterError | None = None
        self.tokens = (0, 0)

    def __enter__(self) -> "Claim":
        self.work.owner = self
        self._slots.apply(self._slots.scheduler.arrived(self.work, time.time()))
        return self

    def __exit__(self, failure: type[BaseException] | None, *details: object) -> None:
        slots = self._slots
        actions = slots.scheduler.finished(self.work, time.time(), *self.tokens, failure is None)
        self.work.owner = None
        if actions:
            slots.apply(actions)

    async def granted(self) -> Endpoint:
        while self.endpoint is None:
            if self.error is not None:
                raise self.error
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        return self.endpoint

    def refuse(self, error: RouterError) -> None:
        self.error = error
        self.wake()

    def wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)


class Slots:
    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self._endpoints: dict[tuple[str, str], Endpoint] = {}

    def endpoint_changed(self, endpoint: Endpoint, draining: bool) -> None:
        self._endpoints[endpoint.pool, endpoint.url] = endpoint
        self.apply(self.scheduler.endpoint_changed(endpoint.status(draining), time.time()))

    def endpoint_removed(self, endpoint: Endpoint) -> None:
        self.apply(self.scheduler.endpoint_removed(endpoint.pool, endpoint.url, time.time()))
        del self._endpoints[endpoint.pool, endpoint.url]

    async def tick(self) -> None:
        self.apply(self.scheduler.tick(time.time()))

    def apply(self, actions: Iterable[Start | Abort | Refuse]) -> None:
        for action in actions:
            claim: Claim = action.work.owner
            if isinstance(action, Start):
                claim.endpoint = self._endpoints[action.endpoint.pool, action.endpoint.url]
                claim.via = action.via
                claim.wake()
            elif isinstance(action, Abort):
                claim.endpoint = None
                if claim.exchange is not None:
                    claim.exchange.fail(Preempted())
            else:
                claim.refuse(refusal(action.reason, action.message, action.retry_after))
