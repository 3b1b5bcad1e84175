"""Keeps what probes have shown of one endpoint's capabilities and weights up to date."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable

import msgspec
import structlog

from crossdock_backends.capabilities import Capabilities, Prober
from crossdock_backends.failures import EngineFailure

log = structlog.get_logger()

_RETRY_SECONDS = 2.0
_MAX_RETRY_SECONDS = 60.0
_CONFIRMED_SECONDS = 1.0
"""Answers that resume within this time of each other share one probe of the weights."""
_WEIGHTS_SECONDS = 10.0
"""While an endpoint is in use: weights can be replaced without a restart."""
_NO_TOOLS_SECONDS = 300.0
"""While an endpoint refuses tools: behind a load balancer, its engines can restart unseen."""


class CapabilityWatch:
    """Probes an endpoint when it comes up, and again when there is reason to doubt the result."""

    def __init__(
        self,
        prober: Callable[[], Prober | None],
        probe_all: Callable[[Prober], Awaitable[Capabilities]],
        changed: Callable[[], None],
    ) -> None:
        self.found: Capabilities | None = None
        self._prober, self._probe_all, self._changed = prober, probe_all, changed
        self._task: asyncio.Task[None] | None = None
        self._is_doubted = False
        self._retry_at, self._retry_seconds = -math.inf, _RETRY_SECONDS
        self._probed_at = self._confirmed_at = self._weights_doubted_at = -math.inf

    @property
    def is_probing(self) -> bool:
        return self._task is not None and not self._task.done()

    def forget(self) -> None:
        """The engine may have been started again, with other flags or weights."""
        self.close()
        self.found, self._retry_at, self._retry_seconds = None, -math.inf, _RETRY_SECONDS

    def doubt(self) -> None:
        self._is_doubted = True

    def doubt_weights(self) -> None:
        self._weights_doubted_at = time.monotonic()

    def keep_fresh(self, is_needed: bool, has_weights_in_use: bool) -> None:
        """Starts a probe if one is due. An endpoint that needs none gets one only when in doubt."""
        if self.is_probing or time.monotonic() < self._retry_at:
            return
        if self.found and not self.found.calls_tools:
            self._is_doubted |= time.monotonic() > self._probed_at + _NO_TOOLS_SECONDS
        if self._is_doubted or (is_needed and self.found is None):
            self._task = asyncio.create_task(self._probe(everything=True))
        elif has_weights_in_use and self._confirmed_at < self._fresh_since(_WEIGHTS_SECONDS):
            self._task = asyncio.create_task(self._probe(everything=False))

    def watch_weights(self) -> None:
        is_due = self._confirmed_at < self._fresh_since(_CONFIRMED_SECONDS)
        if self.found and is_due and not self.is_probing:
            self._task = asyncio.create_task(self._probe(everything=False))

    async def confirm_weights(self) -> bool:
        """Returns whether `found` names the weights that the endpoint has run within a second."""
        since = self._fresh_since(_CONFIRMED_SECONDS)
        for _ in range(2):  # a probe that is under way may have started too long ago
            if self._confirmed_at < since:
                if self._task is None or self._task.done():
                    self._task = asyncio.create_task(self._probe(everything=False))
                await asyncio.wait([self._task])
        return self._confirmed_at >= since

    def close(self) -> None:
        if self._task is not None:
            self._task.cancel()
        self._task = None

    def _fresh_since(self, seconds: float) -> float:
        return max(time.monotonic() - seconds, self._weights_doubted_at)

    async def _probe(self, everything: bool) -> None:
        started, found = time.monotonic(), self.found
        if (prober := self._prober()) is None:
            return
        try:
            if found and found.route and not everything:
                identity = await prober.identity(found.route)
                everything = identity["fingerprint"] != found.fingerprint
                found = msgspec.structs.replace(found, **identity)
            if everything or found is None:
                self._is_doubted, self._retry_at = False, started + self._retry_seconds
                found, self._probed_at = await self._probe_all(prober), started
        except (EngineFailure, ValueError, LookupError, TypeError) as failure:
            log.info("capabilities_unknown", model=prober.model, cause=type(failure).__name__)
            self._retry_at = time.monotonic() + self._retry_seconds
            self._retry_seconds = min(self._retry_seconds * 2, _MAX_RETRY_SECONDS)
            self._is_doubted |= everything
            return
        self._confirmed_at, self._retry_seconds = started, _RETRY_SECONDS
        if found != self.found:
            self.found = found
            self._changed()
