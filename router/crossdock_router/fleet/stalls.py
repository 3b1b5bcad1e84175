"""Notices an endpoint that holds work but gives no output, though its health route passes."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import NamedTuple

import structlog

from crossdock_router.timings import Timings

log = structlog.get_logger()

_LATER_PROBE_MULTIPLE = 4
"""After a probe has passed, the silence is probably an unstreamed answer, so probes are rarer."""


class Silence(NamedTuple):
    """One replica's wait for a silent endpoint, as it appears in the heartbeat."""

    prefill_seconds: float
    is_stalled: bool


class StallWatch:
    """Counts the time that work waits on a silent endpoint, and probes when that grows long.

    The count carries over from one call to the next, since callers may each give up early.
    """

    def __init__(self, url: str, changed: Callable[[], None], timings: Timings) -> None:
        self.silent_seconds = 0.0
        self.is_stalled = False
        """A probe is overdue too, so new work goes elsewhere if it can."""
        self.is_hung = False
        """The stall has outlasted anything that prefill or a queue could explain."""
        self._url, self._changed, self._timings = url, changed, timings
        self._probe_after = timings.probe_after_silence
        self._probing: asyncio.Task[None] | None = None
        self._swept_at = time.monotonic()

    @property
    def needs_probe(self) -> bool:
        return self._probing is None and self.silent_seconds >= self._probe_after

    def sweep(self, now: float, has_output: bool, is_awaited: bool) -> None:
        seconds, self._swept_at = now - self._swept_at, now
        if has_output:
            self.reset()
        elif is_awaited or self._probing:
            # A longer gap is this process's own pause, during which it could not have heard.
            self.silent_seconds += min(seconds, 1.0)

    def suspect(self) -> None:
        """Another replica has found the endpoint stalled, so a first probe need not wait."""
        self.silent_seconds = max(self.silent_seconds, self._timings.probe_after_silence)

    def start_probing(self, probe_times_out: Callable[[], Awaitable[bool]]) -> None:
        self._probing = asyncio.create_task(self._probe(probe_times_out))

    def reset(self) -> None:
        if self._probing:
            self._probing.cancel()
        self._end_stall(self._timings.probe_after_silence)

    async def _probe(self, times_out: Callable[[], Awaitable[bool]]) -> None:
        loop = asyncio.get_running_loop()
        overdue = loop.call_later(self._timings.probe_overdue, self._begin_stall)
        try:
            while await times_out():
                pass
        finally:
            overdue.cancel()
        self._end_stall(self._timings.probe_after_silence * _LATER_PROBE_MULTIPLE)

    def _begin_stall(self) -> None:
        log.warning("endpoint_stalled", endpoint=self._url, seconds=round(self.silent_seconds, 1))
        self.is_stalled = True
        self._changed()

    def _end_stall(self, probe_after: float) -> None:
        self.silent_seconds, self._probe_after, self._probing = 0.0, probe_after, None
        if self.is_stalled:
            self.is_stalled = self.is_hung = False
            self._changed()
