"""Prometheus metrics. Labels come from the policy and the fleet, never from a caller's text."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate
from operator import attrgetter, is_not
from typing import Any

from prometheus_client.metrics_core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)

from crossdock_router.telemetry.completion import Completion
from crossdock_router.telemetry.sums import Account, Sums

_BOUNDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.2, 0.35, 0.5, 0.75, 1, 2, 5, 10, 30, 60, 300)
_WORK_LABELS = ("kind", "pool", "model", "lane", "via", "tenant")
_WORK_COUNTERS = {
    "attempts": "Attempts of calls and job lines on an engine.",
    "prompt_tokens": "Prompt tokens.",
    "completion_tokens": "Generated tokens.",
    "kept_tokens": "Output tokens that resumed attempts did not generate again.",
    "slot_seconds": "Slot time. The kind uptime is the total, used or idle.",
    "cost_dollars": "Cost on priced pools. The kind uptime is the whole bill.",
}
_HISTOGRAMS = {
    "queue": "Time that a call waited for a slot.",
    "first_token": "Time from a stream's arrival to its first event.",
    "call": "Time from a call's arrival to its end.",
}
_TIMES = tuple(map(attrgetter, ("queue_seconds", "first_token_seconds", "seconds")))
"""What each of `_HISTOGRAMS` reads from a call."""
_labels_of = attrgetter("rule", "tenant", "outcome")
_is_known = partial(is_not, None)
_bucket_of = partial(bisect_left, _BOUNDS)

Samples = Mapping[Any, float]  # by a tuple of label values


def gauge(name: str, text: str, labels: Sequence[str], samples: Samples) -> Metric:
    family = GaugeMetricFamily(f"crossdock_{name}", text, labels=labels)
    for values, sample in samples.items():
        family.add_metric(values, sample)
    return family


def counter(name: str, text: str, labels: Sequence[str], samples: Samples) -> Metric:
    family = CounterMetricFamily(f"crossdock_{name}", text, labels=labels)
    for values, sample in samples.items():
        family.add_metric(values, sample)
    return family


class _Histogram:
    __slots__ = ("counts", "total")

    def __init__(self) -> None:
        self.counts = [0] * (len(_BOUNDS) + 1)
        self.total = 0.0

    def observe(self, times: Iterable[float | None]) -> None:
        known: list[Any] = list(filter(_is_known, times))
        for bucket, count in Counter(map(_bucket_of, known)).items():
            self.counts[bucket] += count
        self.total += sum(known)


class Metrics:
    """This replica's counters, as plain sums. The client library's types take a lock each."""

    def __init__(self) -> None:
        self._calls: Counter[tuple[str, ...]] = Counter()
        self._work: defaultdict[tuple[str, ...], Sums] = defaultdict(Sums)
        self._times: defaultdict[tuple[str, ...], tuple[_Histogram, ...]] = defaultdict(
            lambda: tuple(_Histogram() for _ in _HISTOGRAMS)
        )

    def count_refusal(self, outcome: str) -> None:
        self._calls["", "", "", "", outcome] += 1

    def count_calls(self, calls: Iterable[Completion]) -> None:
        """Counts a pool's calls together, which is faster than counting each by itself."""
        by_pool: defaultdict[tuple[str, str], list[Completion]] = defaultdict(list)
        for call in calls:
            by_pool[call.lane, call.attempts[-1].pool if call.attempts else ""].append(call)
        for place, group in by_pool.items():
            for labels, count in Counter(map(_labels_of, group)).items():
                self._calls[place + labels] += count
            if place[1]:
                for histogram, time_of in zip(self._times[place], _TIMES, strict=True):
                    histogram.observe(map(time_of, group))

    def outcomes(self) -> Counter[tuple[str, str]]:
        """Returns the calls since the start, by tenant and outcome."""
        found: Counter[tuple[str, str]] = Counter()
        for (*_, tenant, outcome), count in self._calls.items():
            found[tenant, outcome] += count
        return found

    def count_work(self, entries: Iterable[tuple[Account, Sums]]) -> None:
        for account, sums in entries:
            self._work[tuple(getattr(account, name) for name in _WORK_LABELS)].add(sums)

    def families(self) -> Iterator[Metric]:
        labels = ("lane", "pool", "rule", "tenant", "outcome")
        yield counter("calls", "Calls, by how they ended.", labels, self._calls)
        for name, text in _WORK_COUNTERS.items():
            field = "usd" if name == "cost_dollars" else name
            samples = {
                values: getattr(sums, field)
                for values, sums in self._work.items()
                if not (field == "usd" and sums.unpriced and not sums.usd)
                and (values[0] != "uptime" or field in ("slot_seconds", "usd"))
            }
            yield counter(name, text, _WORK_LABELS, samples)
        edges = [*map(str, _BOUNDS), "+Inf"]
        for position, (name, text) in enumerate(_HISTOGRAMS.items()):
            family = HistogramMetricFamily(
                f"crossdock_{name}_seconds", text, labels=("lane", "pool")
            )
            for values, histograms in self._times.items():
                counts, total = histograms[position].counts, histograms[position].total
                family.add_metric(values, list(zip(edges, accumulate(counts), strict=True)), total)
            yield family
