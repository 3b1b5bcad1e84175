"""Ejects an endpoint, model by model, when its answers show that it is broken.

The health route shows only that the server is up. A model is ejected only when the router's own
probe request fails too. So no caller can take an endpoint from the others, and a broken adapter
cannot take its base model with it. A 429 is about one lane, so it is probed in that lane and
ejects only that lane.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple

import structlog

from crossdock_backends.failures import EngineError, EngineFailure
from crossdock_policies.fleet.endpoints import Outage
from crossdock_policies.policy.schema import Lane
from crossdock_router.fleet.failures import cause_of, kind_of
from crossdock_router.settings import Settings
from crossdock_router.store import clock

log = structlog.get_logger()

_FIRST_BACKOFF_SECONDS = 0.25
# However many requests fail, probes cost the engine little, and batch work starts between them.
_BETWEEN_PROBES_SECONDS = 0.05
_SLOW_START_SHARE = 1 / 16
_SLOW_START_DOUBLING_SECONDS = 1.0
_HALF_LIFE_SECONDS = 15.0
_OUTLIER_EJECTION_SECONDS = 15.0
_OUTLIER_MIN_RATE = 0.1
_OUTLIER_MULTIPLE = 3
_BALANCED_MAX_FAILURE_RATE = 0.5


class Scope(NamedTuple):
    """What a probe or an ejection is about: one model, in one lane or in both."""

    model: str
    lane: Lane | None = None

    def __str__(self) -> str:
        return f"{self.model} in the {self.lane} lane" if self.lane else self.model


SendProbe = Callable[[Scope, str], Awaitable[EngineFailure | None]]
"""Sends a probe request on a route. Raises LookupError if the model is not listed."""


class Health:
    """One endpoint's ejections, the probe requests that end them, and its recent failure rate."""

    def __init__(
        self, url: str, send_probe: SendProbe, changed: Callable[[], None], settings: Settings
    ) -> None:
        self.outages: dict[Scope, Outage] = {}
        self.share = 1.0
        """The share of its slots that the endpoint may use. It grows back after an ejection."""
        self.answers = 0
        self._successes = self._own_failures = 0.0  # both decay with `_HALF_LIFE_SECONDS`
        self._last_failed = Scope(""), ""
        self._url, self._send_probe, self._changed = url, send_probe, changed
        self._max_backoff_seconds = settings.timings.max_ejection
        self._outlier_failures = settings.limits.outlier_failures
        self._probers: dict[Scope, asyncio.Task[None]] = {}
        self._verdicts: dict[Scope, asyncio.Future[bool]] = {}
        """The result of each scope's next probe."""
        self._suspects: set[Scope] = set()
        self._swept_at = self._doubled_at = time.monotonic()

    @property
    def suspect(self) -> bool:
        return bool(self._suspects)

    def check(self, scope: Scope, route: str) -> asyncio.Future[bool]:
        """Returns whether the model is healthy here, by a probe that starts after this call."""
        verdict = self._verdicts.get(scope) or asyncio.get_running_loop().create_future()
        if scope in self.outages:
            verdict.set_result(False)
            return verdict
        self._verdicts[scope] = verdict
        if scope not in self._probers:
            self._start_probing(scope, route)
            # The slot that this failure frees is filled before the probing task first runs.
            self._set_suspect(scope, True)
        return verdict

    def eject(self, scope: Scope, route: str, seconds: float, cause: str) -> None:
        until = clock.now() + seconds
        if scope not in self.outages:
            log.warning("endpoint_out", endpoint=self._url, model=str(scope), cause=cause)
        if scope not in self.outages or self.outages[scope].until < until:
            self.outages[scope] = Outage(cause, until)
            _resolve(self._verdicts.pop(scope, None), False)
            self._changed()
        if scope not in self._probers:
            self._start_probing(scope, route)

    def succeeded(self, slots: int) -> None:
        self.answers += 1
        self._successes += 1
        if self.share < 1:
            self.share = min(1.0, self.share + 1 / slots)
            self._changed()

    def blame(self, scope: Scope, route: str) -> None:
        """Counts a failure against the endpoint, because the same request has since succeeded."""
        self._own_failures += 1
        self._last_failed = scope, route

    def failed_behind_balancer(self) -> bool:
        """Counts a failure. Returns whether so many fail that the whole address may be broken."""
        self._own_failures += 1
        return self._fails_at(_BALANCED_MAX_FAILURE_RATE)

    def sweep(self, now: float) -> None:
        kept = 0.5 ** ((now - self._swept_at) / _HALF_LIFE_SECONDS)
        self._successes, self._own_failures = self._successes * kept, self._own_failures * kept
        self._swept_at = now
        if self.share < 1 and now - self._doubled_at >= _SLOW_START_DOUBLING_SECONDS:
            self.share, self._doubled_at = min(1.0, self.share * 2), now
            self._changed()

    @property
    def fails_often(self) -> bool:
        return self._fails_at(_OUTLIER_MIN_RATE) and not self.outages

    def eject_if_outlier(self, neighbours: Sequence["Health"]) -> None:
        """Ejects at most half of a pool: when all endpoints fail often, some must still serve."""
        serving = [other for other in neighbours if not other.outages]
        failures = sum(other._own_failures for other in serving)
        tries = failures + sum(other._successes for other in serving)
        if len(serving) * 2 <= len(neighbours) or tries < self._outlier_failures:
            return
        rate = self._own_failures / (self._own_failures + self._successes)
        if rate > _OUTLIER_MULTIPLE * failures / tries:
            self._own_failures = 0.0
            cause = f"it fails {rate:.0%} of requests, and its neighbours {failures / tries:.0%}"
            self.eject(*self._last_failed, _OUTLIER_EJECTION_SECONDS, cause)

    def close(self) -> None:
        for prober in self._probers.values():
            prober.cancel()

    def _fails_at(self, rate: float) -> bool:
        tries = self._own_failures + self._successes
        return self._own_failures >= max(self._outlier_failures, rate * tries)

    def _start_probing(self, scope: Scope, route: str) -> None:
        self._probers[scope] = asyncio.create_task(self._keep_probing(scope, route))

    async def _keep_probing(self, scope: Scope, route: str) -> None:
        backoff, verdict = _FIRST_BACKOFF_SECONDS, None
        try:
            while scope in self._verdicts or scope in self.outages:
                if (outage := self.outages.get(scope)) and outage.until > clock.now():
                    await asyncio.sleep(outage.until - clock.now())
                    continue
                verdict = self._verdicts.pop(scope, None)
                self._set_suspect(scope, outage is None)
                failure = await self._send_probe(scope, route)
                _resolve(verdict, failure is None)
                if failure is not None and kind_of(failure) == "unreachable":
                    return  # checks of the health route will find it when it is back
                if failure is not None:
                    asked = failure.retry_after if isinstance(failure, EngineError) else None
                    cause = f"a probe request failed: {cause_of(failure)}"
                    self.eject(scope, route, asked or backoff, cause)
                    backoff = min(backoff * 2, self._max_backoff_seconds)
                elif outage is not None and self.outages[scope] is outage:
                    log.info("endpoint_back", endpoint=self._url, model=str(scope))
                    del self.outages[scope]
                    if scope.lane != "batch":  # Chat has been running, and keeps its slots.
                        self.share, self._doubled_at = _SLOW_START_SHARE, time.monotonic()
                    self._changed()
                self._set_suspect(scope, False)
                await asyncio.sleep(_BETWEEN_PROBES_SECONDS)
        except LookupError:
            pass  # the engine no longer lists the model, which keeps its work away
        finally:
            del self._probers[scope]
            _resolve(verdict, False)
            _resolve(self._verdicts.pop(scope, None), False)
            self._suspects.discard(scope)
            self.outages.pop(scope, None)
            self._changed()

    def _set_suspect(self, scope: Scope, suspect: bool) -> None:
        if suspect != (scope in self._suspects):
            self._suspects ^= {scope}
            self._changed()


def _resolve(verdict: asyncio.Future[bool] | None, is_healthy: bool) -> None:
    if verdict is not None and not verdict.done():
        verdict.set_result(is_healthy)
