"""The one clock of all replicas, which is Redis's.

Deadlines, retention and limits go by this clock, so a machine whose own clock is wrong harms
nothing. Between readings it runs on the monotonic clock, so it also works while Redis is away.
Until the first reading it shows this machine's time.
"""

import time

_offset = time.time() - time.monotonic()


def now() -> float:
    """Returns the Unix time."""
    return time.monotonic() + _offset


def adjust(redis_time: float, asked_at: float) -> None:
    """Takes a reading that was asked for at the monotonic time `asked_at`, and has just arrived."""
    global _offset
    # Redis read its clock at some moment of the round trip. Moving only as far as that requires
    # keeps a slow reply from making the time jump.
    _offset = min(max(_offset, redis_time - time.monotonic()), redis_time - asked_at)


def skew() -> float:
    """Returns the seconds by which this machine's clock is ahead of Redis's."""
    return time.time() - now()


def at_the_earliest() -> float:
    """Returns the earlier of Redis's time and this machine's, for deciding what to delete.

    Data then goes only when both clocks say that it is old, since either may be the wrong one.
    """
    return min(now(), time.time())
