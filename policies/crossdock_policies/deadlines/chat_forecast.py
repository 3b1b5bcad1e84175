"""Forecasts chat from the same hours of earlier days, so that its peak can be rented in time."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping

from crossdock_policies import tuning
from crossdock_policies.deadlines.scaling import PoolScale

HOUR = 3600
ChatHistory = Mapping[int, Mapping[str, float]]
"""The mean number of interactive calls at once, by the hour since 1970 and by model."""


def hours_to_know(now: float) -> list[int]:
    """Returns the past hours that a forecast reads, for a start-up of up to an hour."""
    days = range(1, tuning.FORECAST_DAYS + 1)
    return [int(now // HOUR) + ahead - 24 * back for back in days for ahead in range(3)]


def usual_calls(history: ChatHistory, hour: int) -> dict[str, float]:
    """A weekend is quieter than most days, and the days after it are not, so both must count."""
    first = min(history, default=hour)  # Days before the first call say nothing.
    hours = [hour - 24 * back for back in range(1, tuning.FORECAST_DAYS + 1)]
    days = [history.get(each, {}) for each in hours if each >= first]
    week_ago = days[-1] if len(days) == tuning.FORECAST_DAYS else {}
    return {
        model: max(statistics.median_high(d.get(model, 0.0) for d in days), week_ago.get(model, 0))
        for model in {model for day in days for model in day}
    }


def peak_calls(history: ChatHistory, begin: float, end: float) -> dict[str, float]:
    """Returns the most calls at once that each model is likely to have between two times."""
    peaks: dict[str, float] = defaultdict(float)
    for hour in range(int(begin // HOUR), int(end // HOUR) + 1):
        for model, mean in usual_calls(history, hour).items():
            busiest = mean * tuning.FORECAST_HEADROOM
            peaks[model] = max(peaks[model], busiest + tuning.P95_DEVIATIONS * math.sqrt(busiest))
    return peaks


def endpoints_ahead(
    history: ChatHistory, scales: Iterable[PoolScale], now: float
) -> dict[str, float]:
    """Returns the endpoints that chat's own pools need, from now until a new one could start.

    Pools that are paid for come first. Spot pools do not count, since they may vanish.
    """
    pools = sorted((s for s in scales if not s.pool.settings.is_spot), key=lambda s: s.pool.metered)
    growing = [scale for scale in pools if scale.is_autoscaled(now)]
    if not (history and growing):
        return {}
    lead = max(
        (s.start_seconds or tuning.ASSUMED_START_SECONDS) + s.reaction_seconds for s in growing
    )
    calls, needed = peak_calls(history, now, now + lead), dict[str, float]()
    for scale in pools:
        pool, slots = scale.pool, scale.pool.settings.max_concurrency
        room = capacity = float(slots * (scale.ceiling if scale in growing else pool.up))
        for model in [model for model in calls if pool.models is None or model in pool.models]:
            taken = min(calls[model], room)
            calls[model], room = calls[model] - taken, room - taken
        needed[pool.name] = (capacity - room) / slots if scale in growing else 0.0
    return needed
