"""The set of endpoints: found from the policy, DNS and Kubernetes, and probed in the background."""

import asyncio
import contextlib
import dataclasses
import random
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple
from urllib.parse import urlsplit

import structlog

from crossdock_policies.fleet.endpoints import Drain
from crossdock_policies.policy.schema import Policy
from crossdock_router.background import Alarm, Background, wait_until
from crossdock_router.fleet.discovery import dns
from crossdock_router.fleet.discovery.cluster import Cluster
from crossdock_router.fleet.endpoint import NOT_PROBED, Endpoint, Fault
from crossdock_router.fleet.slots import Slots
from crossdock_router.fleet.stalls import Silence
from crossdock_router.policy.secrets import Access
from crossdock_router.settings import Settings

log = structlog.get_logger()

_PROBES_PER_SECOND = 100  # a large fleet is probed less often, so that probing stays cheap
# A policy edit waits this long for a pool with no healthy endpoint yet, whose calls would fail.
_NEW_POOL_TIMEOUT_SECONDS = 10.0
_FIRST_LIST_SECONDS = 5.0
_CAPABILITIES_SECONDS = 3.0
_MAX_SPARE_CONNECTIONS = 32

_Key = tuple[str, str]


class _Listed(NamedTuple):
    access: Access
    drain: Drain | None = None


def _urls(policy: Policy) -> list[str]:
    return [url for pool in policy.pools.values() for url in pool.endpoints]


class Endpoints:
    """All endpoints that the policy names, directly or through DNS or a Service."""

    def __init__(self, slots: Slots, background: Background, settings: Settings) -> None:
        self._settings, self._timings = settings, settings.timings
        self._slots = slots
        self._background = background
        self._current: dict[_Key, Endpoint] = {}
        self._probers: dict[Endpoint, asyncio.Task[None]] = {}
        self._healthy: dict[str, set[str]] = {}
        self._logged_health: dict[_Key, bool] = {}
        self._leaving: list[Endpoint] = []
        """Endpoints that are no longer listed. They are watched until their work has ended."""
        self._dns = dns.DnsNames()
        self.cluster_news = Alarm()
        self.cluster = Cluster(background, self.cluster_news.ring)
        self._removals: dict[_Key, Drain] = {}
        """The endpoints whose pods are on their way out."""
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
        await self._dns.look_up(_urls(policy), self._timings.first_probe_timeout)
        await self.cluster.wait_for_lists(policy, _FIRST_LIST_SECONDS)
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
        """A router that has not found chat's pods would fail every call, so it is not ready."""
        await wait_until(self._has_found_chat_pods, None)
        assert self._policy is not None
        self._match(*self._policy)
        await self._wait_for_first_probes(self._is_current, None)

    def why_drained(self, endpoint: Endpoint) -> Drain | None:
        if removal := self._removals.get((endpoint.pool, endpoint.url)):
            return removal
        return "operator" if not self.drained.isdisjoint((endpoint.pool, endpoint.name)) else None

    def scaled_in_service(self) -> list[str]:
        return [e.name for e in self.all() if e.config.scale and not self.why_drained(e)]

    def set_drained(self, names: frozenset[str]) -> None:
        changed, self.drained = names ^ self.drained, names
        for endpoint in self.all() if changed else ():
            if endpoint.pool in changed or endpoint.name in changed:
                self._report(endpoint)

    async def follow_dns(self) -> None:
        settled = self._policy
        has_changed = settled and await self._dns.look_up(_urls(settled[0]), dns.TIMEOUT_SECONDS)
        if settled and has_changed and self._policy is settled:
            self._match(*settled)

    async def follow_cluster(self) -> None:
        if self._policy and self.cluster.is_in_use:
            policy, access = self._policy
            listed = self._listed(policy, access)
            removals = {key: found.drain for key, found in listed.items() if found.drain}
            if listed.keys() != self._current.keys() or removals != self._removals:
                self._match(policy, access)

    async def sweep(self) -> None:
        now = time.monotonic()
        for endpoint in self._watched():
            endpoint.sweep(now)
            if endpoint.stalls.silent_seconds or endpoint.name in self.silent_elsewhere:
                self._watch_for_stall(endpoint)
        for pool, revision in self._slots.awaited_revisions():
            for endpoint in self._current.values():
                if endpoint.pool == pool and endpoint.named_version != revision:
                    endpoint.watch_weights()
        for key, drain in self._removals.items():
            if drain == "terminating" and key in self._current:
                self._slots.move_streams(self._current[key])
        for endpoint in self.all():
            # Preemption closes a connection, so the call that takes the slot needs another.
            if endpoint.healthy and (victims := self._slots.preemptible_on(endpoint)):
                endpoint.origin.keep_spare(min(victims, _MAX_SPARE_CONNECTIONS))
            if endpoint.health.fails_often and not endpoint.config.load_balanced:
                others = (e for e in self.all() if e.pool == endpoint.pool and e.healthy)
                endpoint.health.eject_if_outlier([e.health for e in others if e is not endpoint])
        for endpoint in [e for e in self._leaving if not self._slots.holds_work(e)]:
            self._probers.pop(endpoint).cancel()
            endpoint.close()
            self._leaving.remove(endpoint)

    async def close(self) -> None:
        for endpoint in self._watched():
            endpoint.close()
        await self.cluster.api.close()

    def faults(self) -> Iterator[tuple[str, Fault]]:
        for endpoint in self._current.values():
            is_leaving = (endpoint.pool, endpoint.url) in self._removals
            if endpoint.probed and not is_leaving and (cause := endpoint.why_ejected):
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

    def _has_found_chat_pods(self) -> bool:
        if self._policy is None:
            return False
        policy, _ = self._policy
        return all(self.cluster.is_listed(policy.pools[n]) for n in policy.lanes.interactive.pools)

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
        self.cluster.keep_only(policy)
        wanted = self._add(policy, access)
        self._removals = {key: found.drain for key, found in wanted.items() if found.drain}
        for key, endpoint in list(self._current.items()):
            if key in wanted:
                endpoint.configure(policy.pools[endpoint.pool], wanted[key].access)
                self._report(endpoint)
            else:
                self._leaving.append(self._current.pop(key))
                self._healthy.get(endpoint.pool, set()).discard(endpoint.url)
                self._logged_health.pop(key, None)
                self._slots.endpoint_removed(endpoint)

    def _listed(self, policy: Policy, access: Mapping[str, Access]) -> dict[_Key, _Listed]:
        listed: dict[_Key, _Listed] = {}
        for name, pool in policy.pools.items():
            for url in pool.endpoints:
                by_name = dataclasses.replace(access[name], host_name=urlsplit(url).hostname)
                if url.startswith("dns+"):
                    addresses = self._dns.addresses.get(url, ())
                    listed |= {(name, address): _Listed(by_name) for address in addresses}
                elif url.startswith("k8s+"):
                    for address, drain in self.cluster.members(pool, url).items():
                        if drain != "terminating" or (name, address) in self._current:
                            listed[name, address] = _Listed(by_name, drain)
                else:
                    listed[name, url] = _Listed(access[name])
        return listed

    def _add(self, policy: Policy, access: Mapping[str, Access]) -> dict[_Key, _Listed]:
        wanted = self._listed(policy, access)
        for key in [key for key in wanted if key not in self._current]:
            endpoint = Endpoint(
                *key, policy.pools[key[0]], wanted[key].access, self._report, self._settings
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
            self._log_health(endpoint)
            self._slots.endpoint_changed(endpoint, self.why_drained(endpoint))

    def _log_health(self, endpoint: Endpoint) -> None:
        key = pool, url = endpoint.pool, endpoint.url
        if endpoint.problem == NOT_PROBED or self._logged_health.get(key) == endpoint.healthy:
            return
        self._logged_health[key] = endpoint.healthy
        if endpoint.healthy:
            log.info("endpoint_up", pool=pool, endpoint=url, device=endpoint.device)
        elif key not in self._removals:  # A pod that is on its way out is meant to stop.
            log.warning("endpoint_down", pool=pool, endpoint=url, cause=endpoint.problem)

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
