"""Divides a quota of endpoints among the pools that name it.

A pool keeps its endpoints while it has work, since each change of turn costs a model load. The
other pools wait in deadline order. One goes ahead of a running pool only if it would be late.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from crossdock_policies import tuning


class Bid(NamedTuple):
    """What one pool wants of the quota. Times are seconds from now."""

    pool: str
    held: int
    """Its endpoints that are up or starting."""
    kept: int
    """The endpoints that it gets before any job: its minimum, and what chat needs."""
    wanted: int
    most: int
    work: float
    """The endpoint-seconds of its jobs' lines."""
    due: float
    start: float
    is_spot: bool = False
    """It gets only what the others leave, since no deadline may depend on it."""


class Turn(NamedTuple):
    """The endpoints that a pool may have now, and how long it must wait for its first."""

    endpoints: int
    wait_seconds: float = 0.0
    is_late: bool = False


def take_turns(size: int, bids: Sequence[Bid]) -> dict[str, Turn]:
    order = sorted(bids, key=lambda bid: (bid.is_spot, bid.held <= bid.kept, bid.due, bid.pool))
    turns = _in_order(size, order)
    for bid in sorted(bids, key=lambda bid: (bid.due, bid.pool)):
        if not turns[bid.pool].is_late:
            continue
        # It passes the pools that are due later one at a time, so that it evicts the fewest.
        for place in reversed(range(order.index(bid))):
            if order[place].due <= bid.due:
                continue
            others = [each for each in order if each is not bid]
            tried = [*others[:place], bid, *others[place:]]
            if _late_count(better := _in_order(size, tried)) < _late_count(turns):
                order, turns = tried, better
                break
    return turns


def _late_count(turns: dict[str, Turn]) -> int:
    return sum(turn.is_late for turn in turns.values())


def _in_order(size: int, order: Sequence[Bid]) -> dict[str, Turn]:
    """Plays the turns out. Each pool takes the endpoints that come free first, until it is done."""
    kept = {}
    for bid in sorted(order, key=lambda bid: bid.kept):
        kept[bid.pool] = min(bid.kept, size)
        size -= kept[bid.pool]
    free_at, turns = [0.0] * min(size, sum(bid.most for bid in order)), {}
    for bid in order:
        own, most = kept[bid.pool], min(bid.most - kept[bid.pool], len(free_at))
        count = max(0, min(bid.wanted - own, most))
        on_time = bid.due * tuning.PAY_ABOVE
        # A pool that must wait for its turn needs more endpoints than it would need now.
        while 0 < count < most and free_at[0] and _ends_at(bid, own, free_at[:count]) > on_time:
            count += 1
        taken = free_at[:count]
        end = _ends_at(bid, own, taken) if bid.work else math.inf
        wait = 0.0 if own or not bid.wanted else min(taken, default=math.inf)
        is_late = bid.work > 0 and end > (on_time if wait else bid.due)
        turns[bid.pool] = Turn(own + taken.count(0.0), wait, is_late)
        free_at = sorted([*(max(at, end) for at in taken), *free_at[count:]])
    return turns


def _ends_at(bid: Bid, own: int, free_at: Sequence[float]) -> float:
    begins = [
        at if not at and number < bid.held else at + bid.start
        for number, at in enumerate([*[0.0] * own, *free_at])
    ]
    end, work = math.inf, bid.work
    for count, at in enumerate(sorted(begins), 1):
        if at >= end:
            break
        work += at
        end = work / count
    return end
