"""What an endpoint's answers show about it, model by model. Probes know only that it is up.

A model goes out when our own test request fails too, so that no caller's request can take an
endpoint from the others, and no broken adapter can take its base model.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence

import structlog

from crossdock_backends.failures import EngineError, EngineFailure
from crossdock_policies.fleet.endpoints import Outage
from crossdock_router.fleet.failures import cause_of, kind_of

log = structlog.get_logger()

FIRST_PAUSE_SECONDS = 0.25
LONGEST_PAUSE_SECONDS = 5.0
# However many requests fail, tests cost the engine little, and batch work starts between them.
_BETWEEN_TESTS_SECONDS = 0.05
_FIRST_SHARE = 1 / 16
_DOUBLING_SECONDS = 1.0
_HALF_LIFE_SECONDS = 15.0
OUTLIER_SECONDS = 15.0
_OUTLIER_FAILURES = 5
_OUTLIER_RATE = 0.1
_OUTLIER_TIMES = 3

Test = Callable[[str, str], Awaitable[EngineFailure | None]]
"""Sends a test request for a model, on a route. Raises LookupError if it has no such model now."""


class Health:
    def __init__(self, url: str, test: Test, changed: Callable[[], None]) -> None:
        self.outages: dict[str, Outage] = {}
        self.share = 1.0
        """The part of its slots that it may use while it comes back by degrees."""
        self.answers = 0
        self._successes = self._own_failures = 0.0  # of the last half minute or so
        self._last_failed = ("", "")
        self._url, self._test, self._changed = url, test, changed
        self._testers: dict[str, asyncio.Task[None]] = {}
        self._verdicts: dict[str, asyncio.Future[bool]] = {}
        """What the next test of each model will say."""
        self._under_test: set[str] = set()
        self._swept_at = self._doubled_at = time.monotonic()

    @property
    def suspect(self) -> bool:
        return bool(self._under_test)

    def examine(self, model: str, route: str) -> asyncio.Future[bool]:
        """Whether it is sound, by a test that starts after this call. Others share the future."""
        verdict = self._verdicts.get(model) or asyncio.get_running_loop().create_future()
        if model in self.outages:
            verdict.set_result(False)
            return verdict
        self._verdicts[model] = verdict
        if model not in self._testers:
            self._start_testing(model, route)
            self._suspect(model, True)  # now, before the slot that this failure frees is filled
        return verdict

    def rest(self, model: str, route: str, seconds: float, cause: str) -> None:
        until = time.time() + seconds
        if model not in self.outages:
            log.warning("endpoint_out", endpoint=self._url, model=model, cause=cause)
        if model not in self.outages or self.outages[model].until < until:
            self.outages[model] = Outage(cause, until)
            self._settle(self._verdicts.pop(model, None), False)
            self._changed()
        if model not in self._testers:
            self._start_testing(model, route)

    def succeeded(self, slots: int) -> None:
        self.answers += 1
        self._successes += 1
        if self.share < 1:
            self.share = min(1.0, self.share + 1 / slots)
            self._changed()

    def blame(self, model: str, route: str) -> None:
        """A request that failed here has succeeded elsewhere, so it was not poison."""
        self._own_failures += 1
        self._last_failed = model, route

    def sweep(self, now: float) -> None:
        kept = 0.5 ** ((now - self._swept_at) / _HALF_LIFE_SECONDS)
        self._successes, self._own_failures = self._successes * kept, self._own_failures * kept
        self._swept_at = now
        if self.share < 1 and now - self._doubled_at >= _DOUBLING_SECONDS:
            self.share, self._doubled_at = min(1.0, self.share * 2), now
            self._changed()

    @property
    def fails_often(self) -> bool:
        least = _OUTLIER_RATE * (self._own_failures + self._successes)
        return self._own_failures >= max(_OUTLIER_FAILURES, least) and not self.outages

    def leave_if_outlier(self, neighbours: Sequence["Health"]) -> None:
        """At most half of a pool is out this way: when all fail often, some must still serve."""
        serving = [other for other in neighbours if not other.outages]
        failures = sum(other._own_failures for other in serving)
        tries = failures + sum(other._successes for other in serving)
        if len(serving) * 2 <= len(neighbours) or tries < _OUTLIER_FAILURES:
            return
        rate = self._own_failures / (self._own_failures + self._successes)
        if rate > _OUTLIER_TIMES * failures / tries:
            self._own_failures = 0.0
            cause = f"it fails {rate:.0%} of requests, and its neighbours {failures / tries:.0%}"
            self.rest(*self._last_failed, OUTLIER_SECONDS, cause)

    def close(self) -> None:
        for tester in self._testers.values():
            tester.cancel()

    def _start_testing(self, model: str, route: str) -> None:
        self._testers[model] = asyncio.create_task(self._keep_testing(model, route))

    async def _keep_testing(self, model: str, route: str) -> None:
        pause, verdict = FIRST_PAUSE_SECONDS, None
        try:
            while model in self._verdicts or model in self.outages:
                if (outage := self.outages.get(model)) and outage.until > time.time():
                    await asyncio.sleep(outage.until - time.time())
                    continue
                verdict = self._verdicts.pop(model, None)
                self._suspect(model, outage is None)
                failure = await self._test(model, route)
                self._settle(verdict, failure is None)
                if failure is not None and kind_of(failure) == "unreachable":
                    return  # probes take over
                if failure is not None:
                    asked = failure.retry_after if isinstance(failure, EngineError) else None
                    cause = f"a test request failed: {cause_of(failure)}"
                    self.rest(model, route, asked or pause, cause)
                    pause = min(pause * 2, LONGEST_PAUSE_SECONDS)
                elif outage is not None and self.outages[model] is outage:
                    log.info("endpoint_back", endpoint=self._url, model=model)
                    del self.outages[model]
                    self.share, self._doubled_at = _FIRST_SHARE, time.monotonic()
                    self._changed()
                self._suspect(model, False)
                await asyncio.sleep(_BETWEEN_TESTS_SECONDS)
        except LookupError:
            pass  # its list of models keeps the work away now
        finally:
            del self._testers[model]
            self._settle(verdict, False)
            self._settle(self._verdicts.pop(model, None), False)
            self._under_test.discard(model)
            self.outages.pop(model, None)
            self._changed()

    def _suspect(self, model: str, suspect: bool) -> None:
        if suspect != (model in self._under_test):
            self._under_test ^= {model}
            self._changed()

    @staticmethod
    def _settle(verdict: asyncio.Future[bool] | None, sound: bool) -> None:
        if verdict is not None and not verdict.done():
            verdict.set_result(sound)
