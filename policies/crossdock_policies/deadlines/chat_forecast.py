"""Forecasts chat from the same hours of earlier days, so that its peak can be rented in time.

The forecast also tells jobs how many of chat's idle slots will still be idle when they need them.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from crossdock_policies import tuning
from crossdock_policies.deadlines.scaling import PoolScale

HOUR = 3600
ChatHistory = Mapping[int, Mapping[str, float]]
"""The mean number of interactive calls at once, by the hour since 1970 and by model."""


def hours_to_know(now: float) -> range:
    """Returns the past hours that a forecast reads."""
    return range(int(now // HOUR) - 24 * tuning.FORECAST_DAYS, int(now // HOUR))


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


def calls_at_peak(mean: float) -> float:
    """Returns the most calls at once that an hour with this mean is likely to have."""
    busiest = mean * tuning.FORECAST_HEADROOM
    return busiest + tuning.P95_DEVIATIONS * math.sqrt(busiest)


def peak_calls(history: ChatHistory, begin: float, end: float) -> dict[str, float]:
    """Returns the most calls at once that each model is likely to have between two times."""
    peaks: dict[str, float] = defaultdict(float)
    for hour in range(int(begin // HOUR), int(end // HOUR) + 1):
        for model, mean in usual_calls(history, hour).items():
            peaks[model] = max(peaks[model], calls_at_peak(mean))
    return peaks


def forecast_chat(history: ChatHistory, scales: Iterable[PoolScale], now: float) -> None:
    """Gives each of chat's own pools its forecast. Spot pools do not count, as they may vanish."""
    pools = sorted((s for s in scales if not s.pool.settings.is_spot), key=lambda s: s.pool.metered)
    starts = [
        s.start_seconds or tuning.ASSUMED_START_SECONDS for s in pools if s.is_autoscaled(now)
    ]
    lead = max(starts, default=0.0) + max((s.reaction_seconds for s in pools), default=0.0)
    hours = [(now // HOUR + ahead) * HOUR for ahead in range(24)]
    soon, *later = (
        _fill(peak_calls(history, *span), pools, now)
        for span in [(now, now + lead), *zip(hours, hours, strict=True)]
    )
    for number, scale in enumerate(pools):
        scale.forecast = soon[number] if scale.is_autoscaled(now) else 0.0
        scale.chat_ahead = [
            (begin + HOUR, each[number]) for begin, each in zip(hours, later, strict=True)
        ]


def _fill(calls: dict[str, float], pools: Sequence[PoolScale], now: float) -> list[float]:
    """Returns the endpoints of each pool that the calls take, if they fill the pools in order."""
    endpoints = []
    for scale in pools:
        pool, slots = scale.pool, scale.pool.settings.max_concurrency
        room = capacity = float(slots * (scale.ceiling if scale.is_autoscaled(now) else pool.up))
        for model in [model for model in calls if pool.models is None or model in pool.models]:
            taken = min(calls[model], room)
            calls[model], room = calls[model] - taken, room - taken
        endpoints.append((capacity - room) / slots)
    return endpoints
