"""Turns generated tokens into text that is safe to send: whole characters, and no stop string."""

from collections.abc import Callable, Sequence

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"
_CHARACTER_TOKENS = 4
_MAX_CARRIED = 64


class TextStream:
    """The incremental detokenizer of one answer, which also finds stop strings."""

    def __init__(
        self,
        decode: Callable[[list[int]], str],
        stops: Sequence[str] = (),
        follows: Sequence[int] = (),
        *,
        carries: bool = False,
        keeps_stop: bool = False,
    ) -> None:
        """`follows` is the prompt that the text continues, which decides a leading space.

        With `carries` it may end inside a character. The text then begins with the tokens that a
        stream which had written the prompt would still be holding.
        """
        self._decode = decode
        self._stops, self._keeps_stop = stops, keeps_stop
        self._context: list[int] = []
        self._undecoded: list[int] = []
        for carried in range(min(len(follows), _MAX_CARRIED if carries else 0) + 1):
            end = len(follows) - carried
            if (context := self._whole_ending(follows, end)) is not None:
                self._context, self._undecoded = context, list(follows[end:])
                break
        self.carried = len(self._undecoded)
        self._stop_start = ""  # The end of the text so far, if a stop string may begin with it.
        self.stopped_at: str | None = None  # The stop string that ended the text.

    @property
    def stopped(self) -> bool:
        return self.stopped_at is not None

    def push(self, token: int) -> str:
        self._undecoded.append(token)
        new = self._new_text()
        text = self._stop_start + new
        sent = len(self._stop_start) if self._keeps_stop else 0
        if found := self._first_stop(text):
            end, start, self.stopped_at = found
            return text[sent : end if self._keeps_stop else start]
        if not new or new.endswith(_UNFINISHED):
            return ""
        self._context, self._undecoded = self._undecoded, []
        safe = next((at for at in range(len(text)) if self._may_start_stop(text[at:])), len(text))
        self._stop_start = text[safe:]
        return new if self._keeps_stop else text[:safe]

    def flush(self) -> str:
        """The text that was held back. Call it once no more tokens will come."""
        if self.stopped:
            return ""
        return ("" if self._keeps_stop else self._stop_start) + self._new_text()

    def _whole_ending(self, tokens: Sequence[int], end: int) -> list[int] | None:
        """The fewest tokens before `end` that spell its last character, or None inside one.

        More could start inside a character, and some decoders then give up on the rest.
        """
        text = ""
        for count in range(1, min(end, _CHARACTER_TOKENS) + 1):
            text = self._decode(ending := list(tokens[end - count : end]))
            if text and not text.endswith(_UNFINISHED):
                return ending
        return None if text else list(tokens[max(0, end - _CHARACTER_TOKENS) : end])

    def _new_text(self) -> str:
        known = self._decode(self._context)
        return self._decode(self._context + self._undecoded)[len(known) :]

    def _may_start_stop(self, text: str) -> bool:
        return any(stop.startswith(text) for stop in self._stops)

    def _first_stop(self, text: str) -> tuple[int, int, str] | None:
        """The end, start and text of the stop string that is complete first, even in one token."""
        found = [(at + len(stop), at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]
        return min(found, key=lambda match: match[0], default=None)
