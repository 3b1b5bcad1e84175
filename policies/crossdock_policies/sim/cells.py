"""The values in a CSV trace, as programs and spreadsheets write them."""

import re
from collections.abc import Iterable
from datetime import UTC, datetime

MAX_TOKENS = 10_000_000

_LOCAL_DATE = re.compile(r"\b([0-9]{1,2})([./-])([0-9]{1,2})\2([0-9]{4})\b")
_CLOCKS = ("%H:%M:%S.%f", "%H:%M:%S", "%I:%M:%S.%f %p", "%I:%M:%S %p")
_EXAMPLE = "2023-11-16 18:15:46.68"


def date_order(lines: Iterable[str]) -> str | None:
    """How the file writes a date that ends in its year, or None if it can be read two ways."""
    dates = {found.groups() for line in lines if (found := _LOCAL_DATE.search(line))}
    if any(int(second) > 12 for _, _, second, _ in dates):
        return "%m %d %Y"
    # Within one day the order does not matter, since only the gaps between calls are used.
    if len(dates) == 1 or any(int(first) > 12 or mark == "." for first, mark, _, _ in dates):
        return "%d %m %Y"
    return None


def read_time(text: str, order: str | None) -> float:
    try:
        moment = datetime.fromisoformat(text.replace("/", "-").removesuffix(" UTC"))
    except ValueError:
        moment = _local_time(text, order)
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def read_seconds(text: str) -> float:
    if not re.fullmatch(r"[0-9]{1,13}([.,][0-9]+)?([eE][-+]?[0-9]{1,2})?", text):
        raise ValueError(f"{text[:40]!r} is neither seconds nor a time such as {_EXAMPLE}")
    seconds = float(text.replace(",", "."))
    return seconds / 1000 if seconds > 1e11 else seconds  # that large, it is Unix milliseconds


def read_tokens(text: str) -> int:
    count = -1.0
    # Counts are whole, so a mark before exactly three digits can only be grouping thousands.
    if re.fullmatch(r"[1-9][0-9]{0,2}([,.'\u2019\s][0-9]{3}){1,2}", text):
        count = float(re.sub(r"\D", "", text))
    elif re.fullmatch(r"[0-9]{1,8}([.,][0-9]+)?([eE]\+?[0-9]{1,2})?", text):
        count = float(text.replace(",", "."))
    if not (0 <= count <= MAX_TOKENS and count.is_integer()):
        raise ValueError(f"{text[:40]!r} is not a count of tokens from 0 to {MAX_TOKENS:,}")
    return int(count)


def _local_time(text: str, order: str | None) -> datetime:
    spaced = _LOCAL_DATE.sub(r"\1 \3 \4", text)
    if spaced != text and order is None:
        raise ValueError(f"{text[:40]!r} could be day or month first; write it as {_EXAMPLE}")
    spaced = re.sub(r"(:[0-9]{2})[.,]([0-9]{1,6})[0-9]*", r"\1.\2", spaced).replace(",", "")
    for date in (order or "%Y-%m-%d", "%Y-%m-%d", "%d %b %Y", "%b %d %Y"):
        for clock in _CLOCKS:
            try:
                return datetime.strptime(spaced, f"{date} {clock}")
            except ValueError:
                continue
    raise ValueError(f"{text[:40]!r} is not a time with seconds, such as {_EXAMPLE}")
