"""The set of endpoints: found from the policy and DNS, and probed in the background."""

import asyncio
import contextlib
import dataclasses
import random
import socket
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import urlsplit

import structlog

from crossdock_policies.policy.schema import Policy
from crossdock_router.background import Background
from crossdock_router.fleet.endpoint import Endpoint, Fault
from crossdock_router.fleet.slots import Slots
from crossdock_router.fleet.stalls import Silence
from crossdock_router.policy.secrets import Access
from crossdock_router.settings import Settings

log = structlog.get_logger()

_PROBES_PER_SECOND = 100  # a large fleet is probed less often, so that probing stays cheap
# A policy edit waits this long for a pool with no healthy endpoint yet, whose calls would fail.
_NEW_POOL_TIMEOUT_SECONDS = 10.0
_DNS_TIMEOUT_SECONDS = 3.0
_CAPABILITIES_SECONDS = 3.0
_MAX_SPARE_CONNECTIONS = 32
_NO_SUCH_NAME = (socket.EAI_NONAME, getattr(socket, "EAI_NODATA", socket.EAI_NONAME))

_Key = tuple[str, str]


async def _addresses_of(host: str, port: int) -> Sequence[tuple[Any, ...]]:
    return await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)


class Endpoints:
    """All endpoints that the policy names, directly or through DNS."""

    def __init__(self, slots: Slots, background: Background, settings: Settings) -> None:
        self._settings, self._timings = settings, settings.timings
        self._slots = slots
        self._background = background
        self._current: dict[_Key, Endpoint] = {}
        self._probers: dict[Endpoint, asyncio.Task[None]] = {}
        self._healthy: dict[str, set[str]] = {}
        self._leaving: list[Endpoint] = []
        """Endpoints that are no longer listed. They are watched until their work has ended."""
        self._addresses: dict[str, list[str]] = {}
        self._policy: tuple[Policy, Mapping[str, Access]] | None = None
        self.drained: frozenset[str] = frozenset()
        """The names of the drained pools, and of the endpoints that are drained by themselves."""
        self.silent_elsewhere: Mapping[str, Sequence[Silence]] = {}
        """What the other replicas say of each endpoint on which they wait, by its name."""

    def all(self) -> list[Endpoint]:
        return list(self._current.values())

    async def prepare(self, policy: Policy, access: Mapping[str, Access], serving: bool) -> None:
        """Adds a policy's new endpoints and lets them be probed before it takes effect."""
        self._policy = None
        await self._look_up(policy, self._timings.first_probe_timeout)
        self._add(policy, access)
        await self._wait_for_first_probes(self._is_current, self._timings.first_probe_timeout)
        if serving:
            await self._wait_for_first_probes(
                lambda e: not self._healthy[e.pool], _NEW_POOL_TIMEOUT_SECONDS
            )

    def commit(self, policy: Policy, access: Mapping[str, Access]) -> None:
        self._slots.set_policy(policy)
        self._match(policy, access)

    async def wait_for_probes(self) -> None:
        await self._wait_for_first_probes(self._is_current, None)

    def is_drained(self, endpoint: Endpoint) -> bool:
        return endpoint.pool in self.drained or endpoint.name in self.drained

    def set_drained(self, names: frozenset[str]) -> None:
        changed, self.drained = names ^ self.drained, names
        for endpoint in self.all() if changed else ():
            if endpoint.pool in changed or endpoint.name in changed:
                self._report(endpoint)

    async def follow_dns(self) -> None:
        settled = self._policy
        if (
            settled
            and await self._look_up(settled[0], _DNS_TIMEOUT_SECONDS)
            and self._policy is settled
        ):
            self._match(*settled)

    async def sweep(self) -> None:
        now = time.monotonic()
        for endpoint in self._watched():
            endpoint.sweep(now)
            if endpoint.stalls.silent_seconds or endpoint.name in self.silent_elsewhere:
                self._watch_for_stall(endpoint)
        for endpoint in self._current.values():
            # Preemption closes a connection, so the call that takes the slot needs another.
            if endpoint.healthy and (victims := self._slots.preemptible_on(endpoint)):
                endpoint.origin.keep_spare(min(victims, _MAX_SPARE_CONNECTIONS))
        for endpoint in [
            e for e in self.all() if e.health.fails_often and not e.config.load_balanced
        ]:
            others = (e for e in self._current.values() if e.pool == endpoint.pool and e.healthy)
            endpoint.health.eject_if_outlier([e.health for e in others if e is not endpoint])
        for endpoint in [
            endpoint for endpoint in self._leaving if not self._slots.holds_work(endpoint)
        ]:
            self._probers.pop(endpoint).cancel()
            endpoint.close()
            self._leaving.remove(endpoint)

    def close(self) -> None:
        for endpoint in self._watched():
            endpoint.close()

    def faults(self) -> Iterator[tuple[str, Fault]]:
        for endpoint in self._current.values():
            if endpoint.probed and (cause := endpoint.why_ejected):
                yield endpoint.name, Fault(endpoint.serving, cause)

    def stalled_streams(self) -> Iterator[tuple[Endpoint, int]]:
        """Yields the endpoints that are hung or have silent streams, with the streams' count."""
        seconds, now = self._timings.stalled_stream, time.monotonic()
        for endpoint in self._watched():
            if endpoint.stalls.is_hung or endpoint.origin.stalled_streams(seconds, now):
                allowed = seconds + self._slots.prefill_seconds(endpoint)
                count = endpoint.origin.stalled_streams(allowed, now)
                if count or endpoint.stalls.is_hung:
                    yield endpoint, count

    def silences(self) -> dict[str, Silence]:
        """Returns what this replica tells the others of the endpoints that keep it waiting."""
        return {
            endpoint.name: Silence(self._slots.prefill_seconds(endpoint), stalls.is_stalled)
            for endpoint in self._watched()
            if (stalls := endpoint.stalls).silent_seconds and endpoint.origin.in_use
        }

    def _watched(self) -> list[Endpoint]:
        return [*self._current.values(), *self._leaving]

    def _watch_for_stall(self, endpoint: Endpoint) -> None:
        stalls, elsewhere = endpoint.stalls, self.silent_elsewhere.get(endpoint.name, ())
        if not self._is_current(endpoint) and self._slots.model_at_work_on(endpoint) is None:
            stalls.reset()  # Its probe would keep it in use.
            return
        if any(each.is_stalled for each in elsewhere) and (
            stalls.silent_seconds or not endpoint.origin.in_use
        ):
            stalls.suspect()
        if stalls.needs_probe and endpoint.healthy:
            endpoint.probe_stall(self._slots.model_at_work_on(endpoint))
        if stalls.is_stalled:
            others_prefill = sum(each.prefill_seconds for each in elsewhere)
            hung_seconds = self._timings.stalled_stream
            stalls.is_hung = self._slots.move_stalled_work(endpoint, others_prefill, hung_seconds)

    def _match(self, policy: Policy, access: Mapping[str, Access]) -> None:
        self._policy = (policy, access)
        wanted = self._add(policy, access)
        for key, endpoint in list(self._current.items()):
            if key in wanted:
                endpoint.configure(policy.pools[endpoint.pool], wanted[key])
                self._report(endpoint)
            else:
                self._leaving.append(self._current.pop(key))
                self._healthy.get(endpoint.pool, set()).discard(endpoint.url)
                self._slots.endpoint_removed(endpoint)

    def _add(self, policy: Policy, access: Mapping[str, Access]) -> dict[_Key, Access]:
        wanted: dict[_Key, Access] = {}
        for name, pool in policy.pools.items():
            for url in pool.endpoints:
                if url.startswith("dns+"):
                    by_name = dataclasses.replace(access[name], host_name=urlsplit(url).hostname)
                    wanted |= {(name, found): by_name for found in self._addresses.get(url, ())}
                else:
                    wanted[name, url] = access[name]
        for key in [key for key in wanted if key not in self._current]:
            endpoint = Endpoint(
                *key, policy.pools[key[0]], wanted[key], self._report, self._settings
            )
            self._current[key] = endpoint
            self._report(endpoint)
            self._probers[endpoint] = self._background.start(self._keep_probing(endpoint))
        return wanted

    async def _wait_for_first_probes(
        self, needed: Callable[[Endpoint], bool], timeout: float | None
    ) -> None:
        endpoints = self.all()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while any(not e.probed and needed(e) for e in endpoints):
                    await asyncio.sleep(0.005)
                # Work that starts before this is known cannot be resumed, but it can run.
                async with asyncio.timeout(_CAPABILITIES_SECONDS):
                    while any(e.is_being_identified and needed(e) for e in endpoints):
                        await asyncio.sleep(0.005)

    def _is_current(self, endpoint: Endpoint) -> bool:
        return self._current.get((endpoint.pool, endpoint.url)) is endpoint

    def _report(self, endpoint: Endpoint) -> None:
        if self._is_current(endpoint):
            healthy = self._healthy.setdefault(endpoint.pool, set())
            (healthy.add if endpoint.healthy else healthy.discard)(endpoint.url)
            self._slots.endpoint_changed(endpoint, self.is_drained(endpoint))

    async def _keep_probing(self, endpoint: Endpoint) -> None:
        while True:
            try:
                gauges = endpoint.gauges
                healthy = self._healthy[endpoint.pool]
                await endpoint.probe(len(healthy) > (endpoint.url in healthy))
                if endpoint.gauges is not gauges:
                    self._slots.report_kv_usage(endpoint)
            except Exception:
                log.exception("probe_failed", endpoint=endpoint.url)
                endpoint.probed = True
            seconds = max(self._timings.health_interval, len(self._current) / _PROBES_PER_SECOND)
            # Each failed call rings the alarm, so this floor limits the rate of probes.
            await asyncio.sleep(0.2)
            await endpoint.alarm.sleep(seconds * random.uniform(0.6, 1.0))

    async def _look_up(self, policy: Policy, timeout: float) -> bool:
        """Refreshes the addresses of every `dns+` endpoint, and says whether any changed."""
        urls = [u for pool in policy.pools.values() for u in pool.endpoints if u.startswith("dns+")]
        before = dict(self._addresses)
        await asyncio.gather(*(self._resolve(url, timeout) for url in urls))
        return self._addresses != before

    async def _resolve(self, url: str, timeout: float) -> None:
        parts = urlsplit(url.removeprefix("dns+"))
        port = parts.port or (443 if parts.scheme == "https" else 80)
        try:
            # A name with no earlier answer has nothing to fall back on.
            async with asyncio.timeout(timeout if url in self._addresses else _DNS_TIMEOUT_SECONDS):
                records = await _addresses_of(parts.hostname or "", port)
        except (OSError, UnicodeError) as error:
            # A headless service with no pods has no name. Any other failure keeps what we know.
            if getattr(error, "errno", None) not in _NO_SUCH_NAME:
                return
            records = []
        # A pod with both kinds of address is still one endpoint.
        hosts = {str(r[4][0]) for r in records if r[0] == socket.AF_INET} or {
            f"[{r[4][0]}]" for r in records
        }
        self._addresses[url] = sorted(f"{parts.scheme}://{h}:{port}{parts.path}" for h in hosts)
