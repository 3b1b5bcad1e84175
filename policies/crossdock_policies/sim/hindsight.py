"""What no scheduler could beat, even one that knew the whole trace in advance.

Work is counted at the least engine time that it could take: full batches, no wasted step, every
repeated prefix cached, and each piece on whichever of its lane's pools suits it best. A fleet is
ruled out when, in some stretch of time, the work that must be done exceeds the time that it has.
Short bursts and the first-token goal are ignored, so real fleets need more.
"""

from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, product

from crossdock_policies.policy.schema import Lane, Policy
from crossdock_policies.sim.engine import PrefixCache
from crossdock_policies.sim.profiles import profile_of
from crossdock_policies.sim.traces import TraceCall
from crossdock_policies.sim.workload import Workload

_CALL_SECONDS = 30.0
"""A call is assumed to have to end within this long."""
_MAX_EDGES = 24

_Size = tuple[int, int, int, int]
"""The tokens to prefill, the tokens to decode, their total context, and the KV cache held."""


class Hindsight:
    """A lower bound on the fleet that a workload needs."""

    def __init__(self, policy: Policy, workload: Workload) -> None:
        self._policy, self._workload = policy, workload
        self._pools = policy.lanes.used_pools()
        self._prices = {name: policy.pools[name].usd_per_endpoint_hour for name in self._pools}
        self._cache = PrefixCache(2**62)
        self._calls = self._sizes(workload.calls)
        self._windows = [(job.submitted, job.deadline) for job in workload.jobs]
        self._jobs = [self._sizes(job.lines) for job in workload.jobs]
        if runs := [run for run in workload.runs if run.due <= workload.seconds]:
            self._windows.append((0.0, workload.seconds))
            self._jobs.append(self._sizes([turn for run in runs for turn in run.turns]))
        self._needs: list[tuple[dict[str, float], float]] = []
        """Pairs of a worth per endpoint of each pool, and the least worth that a fleet needs."""
        for by_chunks in (False, True):
            call_times = self._times(self._calls, "interactive", by_chunks)
            job_times = [self._times(lines, "batch", by_chunks) for lines in self._jobs]
            for worth in self._valuations(by_chunks):
                self._needs.append((worth, self._peak(worth, call_times, job_times)))

    def could_serve(self, counts: Mapping[str, int]) -> bool:
        """False if no schedule on that many endpoints does the work in time."""
        return all(
            sum(worth[name] * counts.get(name, 0) for name in worth) >= need
            for worth, need in self._needs
        )

    def least_usd_per_hour(self) -> float | None:
        """The lowest cost if endpoints were sold in fractions, or None without prices."""
        return max((need for worth, need in self._needs if worth == self._prices), default=None)

    def _sizes(self, calls: Sequence[TraceCall]) -> list[_Size]:
        sizes = []
        for call in calls:
            uncached = call.prompt_tokens - (self._cache.use(call) if call.prefix else 0)
            decoded = max(0, call.output_tokens - 1)
            context = decoded * call.prompt_tokens + decoded * (decoded - 1) // 2
            sizes.append((uncached, decoded, context, call.prompt_tokens + call.output_tokens))
        return sizes

    def _times(self, sizes: Sequence[_Size], lane: Lane, by_chunks: bool) -> dict[str, list[float]]:
        """Engine seconds on each of the lane's pools.

        A step holds at most one chunk of prompt and one token for each call that has a slot and
        fits the cache. Either limit gives a least number of steps; `by_chunks` says which to use.
        """
        times = {}
        for name in self._policy.lanes.used_pools(lane):
            pool = self._policy.pools[name]
            profile = profile_of(pool)[0]
            step = profile.step_ms / 1000
            prefill = (
                1 / profile.prefill_tokens_per_second + by_chunks * step / profile.prefill_chunk
            )
            decode, shared = profile.sequence_ms / 1000, (not by_chunks) * step
            slot, cache = 1 / pool.max_concurrency, profile.cache_tokens
            attend = profile.context_ms / 1e6
            times[name] = [
                a * prefill + b * (decode + shared * max(slot, min(1, held / cache))) + c * attend
                for a, b, c, held in sizes
            ]
        return times

    def _valuations(self, by_chunks: bool) -> Iterator[dict[str, float]]:
        """Any worth given to each pool's time yields a valid bound. These yield tight ones."""
        if None not in self._prices.values():
            yield {name: price or 0.0 for name, price in self._prices.items()}
        sample = self._calls[::50] + [size for job in self._jobs for size in job[::50]]
        times = self._times(sample, "interactive", by_chunks)
        times |= self._times(sample, "batch", by_chunks)
        speeds = {name: 1 / max(1e-9, sum(times[name])) for name in self._pools}
        yield speeds
        for name, factor in product(self._pools, (0.0, 0.8)):
            yield speeds | {name: speeds[name] * factor}

    def _peak(
        self,
        worth: dict[str, float],
        call_times: dict[str, list[float]],
        job_times: list[dict[str, list[float]]],
    ) -> float:
        def cheapest(times: dict[str, list[float]]) -> Iterator[float]:
            return map(min, zip(*([worth[n] * t for t in times[n]] for n in times), strict=True))

        calls, jobs = self._workload.calls, self._windows
        arrivals = [call.at for call in calls]
        before = [0.0, *accumulate(cheapest(call_times))]
        job_work = [sum(cheapest(times)) for times in job_times]
        span = self._workload.seconds + _CALL_SECONDS
        edges = [span * index / _MAX_EDGES for index in range(_MAX_EDGES + 1)]
        stride = 1 + len(jobs) // _MAX_EDGES
        starts = edges + [submitted for submitted, _ in jobs[::stride]]
        ends = edges + [due for _, due in jobs[::-stride]]
        peak = 0.0
        for start, end in product(starts, ends):
            if end > start:
                first, last = (bisect_left(arrivals, at) for at in (start, end - _CALL_SECONDS))
                work = max(0.0, before[last] - before[first]) + sum(
                    size
                    for (submitted, due), size in zip(jobs, job_work, strict=True)
                    if start <= submitted and due <= end
                )
                peak = max(peak, work / (end - start))
        return peak
