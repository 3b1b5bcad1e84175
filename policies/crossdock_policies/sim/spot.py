"""When a spot pool has capacity: from a recorded trace, or drawn from published statistics."""

import math
import random
from bisect import bisect_right
from dataclasses import dataclass
from itertools import groupby

import msgspec

from crossdock_policies.sim.traces import TraceError

# The ranges of AWS's zones in skypilot-org/spot-traces (Wu et al., "Can't Be Late", NSDI 2024).
_AVAILABILITY = (0.17, 0.90)
_MEDIAN_SPELL_SECONDS = (20 * 60, 85 * 60)
_MEAN_SPELL_SECONDS = (0.7 * 3600, 10 * 3600)


@dataclass(frozen=True, slots=True)
class Availability:
    """The share of a pool's maximum that can be had from each of `times` on."""

    times: list[float]
    shares: list[float]

    def at(self, now: float) -> float:
        return self.shares[max(0, bisect_right(self.times, now) - 1)]


def generate(seed: str, seconds: float) -> Availability:
    """Draws one zone. Its spells and gaps are log-normal, so most are short and a few very long."""
    chance = random.Random(seed)
    # In the traces, the zones that have capacity most often also keep it longest.
    quality = chance.random()
    available = _between(_AVAILABILITY, quality)
    mean = math.exp(_between([math.log(each) for each in _MEAN_SPELL_SECONDS], quality))
    median = min(mean / 1.5, _between(_MEDIAN_SPELL_SECONDS, (quality + chance.random()) / 2))
    spread = math.sqrt(2 * math.log(mean / median))
    times, shares, now, is_up = [], [], -10 * mean, False
    while now < seconds:
        times.append(now)
        shares.append(float(is_up))
        typical = median if is_up else median * (1 - available) / available
        now, is_up = now + chance.lognormvariate(math.log(typical), spread), not is_up
    return Availability(times, shares)


class _Metadata(msgspec.Struct):
    gap_seconds: float


class _Trace(msgspec.Struct):
    metadata: _Metadata
    data: list[int]


def read_availability(text: str, name: str) -> Availability:
    """Reads SkyPilot's format. A trace's largest count stands for the pool's maximum."""
    try:
        trace = msgspec.json.decode(text, type=_Trace)
    except msgspec.DecodeError as error:
        raise TraceError(f"{name} is not a trace of spot availability: {error}") from None
    if not trace.data or min(trace.data) < 0 or trace.metadata.gap_seconds <= 0:
        raise TraceError(f"{name} needs a `gap_seconds` above 0, and counts of 0 or more in `data`")
    times, shares, ticks, most = [], [], 0, max(1, *trace.data)
    for count, run in groupby(trace.data):
        times.append(ticks * trace.metadata.gap_seconds)
        shares.append(count / most)
        ticks += len(list(run))
    # What follows the trace's end is unknown, so no plan may profit from it.
    return Availability([*times, ticks * trace.metadata.gap_seconds], [*shares, 0.0])


def _between(bounds: tuple[float, float] | list[float], share: float) -> float:
    return bounds[0] + (bounds[1] - bounds[0]) * share
