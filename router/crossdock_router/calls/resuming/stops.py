"""Finds stop strings where no engine can: across a seam between two attempts."""

from collections.abc import Sequence


class StopFilter:
    """Holds back text that may be the start of a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._longest = max(map(len, stops))
        self.held = ""

    def find(self, before: str, new: str) -> tuple[int, str] | None:
        """The stop string that `new` completes first, and where in `new` it starts."""
        tail = before[len(before) - self._longest + 1 :] if len(before) >= self._longest else before
        found = [
            (at + len(stop), at - len(tail), stop)
            for stop in self._stops
            if (at := (tail + new).find(stop, max(0, len(tail) - len(stop) + 1))) >= 0
        ]
        return min(found, key=lambda match: match[0])[1:] if found else None

    def release(self, new: str, stop_at: int | None, last: bool) -> str:
        """What the caller may now see. `stop_at` is where in `new` a stop string starts."""
        text, self.held = self.held + new, ""
        if stop_at is not None:
            return text[: max(0, len(text) - len(new) + stop_at)]
        if not last:
            starts = range(max(0, len(text) - self._longest + 1), len(text))
            cut = next((n for n in starts if self._may_start(text[n:])), len(text))
            text, self.held = text[:cut], text[cut:]
        return text

    def _may_start(self, text: str) -> bool:
        return any(stop.startswith(text) for stop in self._stops)
