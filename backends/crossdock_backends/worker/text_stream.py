"""Turns generated tokens into text that is safe to send: whole characters, and no stop string."""

from collections.abc import Callable, Sequence

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"
_CONTEXT_TOKENS = 4


class TextStream:
    def __init__(
        self,
        decode: Callable[[list[int]], str],
        stops: Sequence[str] = (),
        follows: Sequence[int] = (),
    ) -> None:
        """`follows` is the prompt that the text continues, which decides a leading space."""
        self._decode = decode
        self._stops = stops
        self._context = list(follows[-_CONTEXT_TOKENS:])
        if decode(self._context).endswith(_UNFINISHED):
            self._context = []
        self._undecoded: list[int] = []
        self._held = ""
        self.stopped = False

    def push(self, token: int) -> str:
        self._undecoded.append(token)
        text = self._new_text()
        if not text or (text.endswith(_UNFINISHED) and self._first_stop(self._held + text) is None):
            return ""
        self._context, self._undecoded = self._undecoded, []
        return self._release(self._held + text)

    def flush(self) -> str:
        """What was held back, once no more tokens will come."""
        return "" if self.stopped else self._held + self._new_text()

    def _new_text(self) -> str:
        known = self._decode(self._context)
        return self._decode(self._context + self._undecoded)[len(known) :]

    def _first_stop(self, text: str) -> int | None:
        return min((at for stop in self._stops if (at := text.find(stop)) >= 0), default=None)

    def _release(self, text: str) -> str:
        if (stop_at := self._first_stop(text)) is not None:
            self.stopped = True
            return text[:stop_at]
        for at in range(len(text)):
            if any(stop.startswith(text[at:]) for stop in self._stops):
                self._held = text[at:]
                return text[:at]
        self._held = ""
        return text
