"""Durations as people write them: `500ms`, `30s`, `1h30m`, `30d`."""

import re

_MILLISECONDS = {"d": 86_400_000, "h": 3_600_000, "m": 60_000, "s": 1000, "ms": 1}
_SPELLINGS = {
    "ms": ("ms", "msec", "millisecond", "milliseconds"),
    "s": ("s", "sec", "secs", "second", "seconds"),
    "m": ("m", "min", "mins", "minute", "minutes"),
    "h": ("h", "hr", "hrs", "hour", "hours"),
    "d": ("d", "day", "days"),
}
_UNITS = {word: _MILLISECONDS[unit] for unit, words in _SPELLINGS.items() for word in words}
_TERM = re.compile(r"([0-9]+(?:\.[0-9]+)?|\.[0-9]+)\s*([a-z]+)\s*")
_LONGEST_TEXT = 64
_LONGEST_SECONDS = 3650 * 86_400


def parse_duration(text: str) -> float:
    """Return the seconds in `text`. A bare number is refused, since its unit would be a guess."""
    rest = text.strip().lower()
    if rest == "0":
        return 0.0
    if not rest or len(rest) > _LONGEST_TEXT:
        raise _not_a_duration(text)
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", rest):
        raise ValueError(f"{rest!r} needs a unit, such as {rest}s, {rest}m or {rest}h")
    terms = _TERM.findall(rest)
    if _TERM.sub("", rest) or any(unit not in _UNITS for _, unit in terms):
        raise _not_a_duration(text)
    milliseconds = sum(float(number) * _UNITS[unit] for number, unit in terms)
    if milliseconds > _LONGEST_SECONDS * 1000:
        raise ValueError(f"{text!r} is too long a duration; the limit is 3650d")
    return milliseconds / 1000


def format_duration(seconds: float) -> str:
    """Write `seconds` so that `parse_duration` reads it back, to the millisecond."""
    if seconds < 0:
        return "-" + format_duration(-seconds)
    left = round(seconds * 1000)
    if 0 < left < 1000:
        return f"{left}ms"
    terms = []
    for unit in "dhm":
        count, remainder = divmod(left, _MILLISECONDS[unit])
        if count and (unit != "d" or count > 1):  # 24h and 36h read better than 1d and 1d12h
            terms.append(f"{count}{unit}")
            left = remainder
    if left or not terms:
        terms.append(f"{left / 1000:g}s")
    return "".join(terms)


def _not_a_duration(text: str) -> ValueError:
    return ValueError(
        f"{text[:_LONGEST_TEXT]!r} is not a duration; write one such as 500ms, 30s, 4m, 1h30m or 2d"
    )
