"""Reads a deadline that is a time of day or a timestamp."""

import re
from datetime import datetime, time, timedelta

_TIME_OF_DAY = re.compile(r"\d\d?:\d\d\b.*")
_TIMESTAMP = re.compile(r"\d{4}-\d\d-\d\d[T ].*")


def is_moment(text: str) -> bool:
    return bool(_TIME_OF_DAY.fullmatch(text.strip()) or _TIMESTAMP.fullmatch(text.strip()))


def read_moment(text: str, now: float) -> datetime:
    """Returns a timestamp, or the next time that the clock shows a time of day.

    The result has no zone if the text has none. It is then in this machine's zone.
    """
    text = text.strip()
    try:
        if not _TIME_OF_DAY.fullmatch(text):
            return datetime.fromisoformat(text)
        at = time.fromisoformat(text if text[2] == ":" else f"0{text}")
    except ValueError:
        examples = "08:00, 08:00+01:00 or 2027-01-31T08:00"
        raise ValueError(f"{text[:40]!r} is not a time such as {examples}") from None
    today = datetime.combine(datetime.fromtimestamp(now, at.tzinfo).date(), at)
    # Adding a day keeps the time on the clock, also across a change to summer time.
    return today if today.timestamp() > now else today + timedelta(days=1)
