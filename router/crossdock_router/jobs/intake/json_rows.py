"""Splits text into JSON values, with the line on which each starts. Memory stays flat."""

import json
import re
from collections.abc import Iterator
from typing import IO

from crossdock_router import limits
from crossdock_router.jobs.intake.text import BadFile

# Joined files keep their byte-order marks, and old editors end a file with Ctrl-Z.
PADDING = " \t\r\n\f\ufeff\x1a\x00\xa0\u200b"

_ARRAY = re.compile(r"\[\s*(\{|\]\s*\Z)")
_SPREAD_OBJECT = re.compile(r"\{[ \t]*\n|\{[^\n]*[,\[{][ \t]*\n[ \t]+[\"{]")
_GAP = re.compile(f"[{PADDING}]*")
_CHUNK = 64 * 1024


def json_rows(text: IO[str], head: str) -> Iterator[tuple[int, str]]:
    """Yields the values of JSON Lines, of a JSON array, or of consecutive indented objects."""
    head = head.lstrip(PADDING)
    if _ARRAY.match(head) or _SPREAD_OBJECT.match(head):
        return _Values(text).read()
    return ((n, row) for n, line in enumerate(lines(text), 1) if (row := line.strip(PADDING)))


def lines(text: IO[str]) -> Iterator[str]:
    number = 0
    while line := text.readline(limits.LINE_BYTES + 1):
        number += 1
        if len(line) > limits.LINE_BYTES:
            raise _too_long(number)
        yield line


def _too_long(line: int) -> BadFile:
    return BadFile(line, f"longer than {limits.LINE_BYTES // limits.MIB} MiB")


class _Values:
    def __init__(self, text: IO[str]) -> None:
        self._text = text
        self._buffer = ""
        self._position = 0
        self._line = 1
        self._decode = json.JSONDecoder().raw_decode

    def read(self) -> Iterator[tuple[int, str]]:
        while first := self._peek():
            if first != "[":
                yield self._value()
                continue
            self._advance(self._position + 1)
            while (mark := self._peek()) != "]":
                if not mark:
                    raise BadFile(self._line, "the array never closes; the file is cut short")
                yield self._value()
                if (mark := self._peek()) == ",":
                    self._advance(self._position + 1)
                elif mark not in ("]", ""):
                    raise BadFile(self._line, "expected ',' or ']' after an array item")
            self._advance(self._position + 1)

    def _peek(self) -> str:
        while True:
            gap = _GAP.match(self._buffer, self._position)
            self._advance(gap.end() if gap else self._position)
            if self._position < len(self._buffer) or not self._refill():
                return self._buffer[self._position : self._position + 1]

    def _value(self) -> tuple[int, str]:
        while True:
            try:
                end = self._decode(self._buffer, self._position)[1]
            except json.JSONDecodeError as error:
                # Only an error on the buffer's last line can be mended by more text.
                if "\n" in self._buffer[error.pos :] or not self._refill():
                    line = self._line + self._buffer.count("\n", self._position, error.pos)
                    raise BadFile(line, f"not valid JSON: {error.msg}", "invalid_json") from None
            except (RecursionError, ValueError):
                raise BadFile(self._line, "the JSON is nested too deeply or too large") from None
            else:
                if end < len(self._buffer) or not self._refill():
                    row = self._line, self._buffer[self._position : end]
                    self._advance(end)
                    return row

    def _advance(self, position: int) -> None:
        self._line += self._buffer.count("\n", self._position, position)
        self._position = position

    def _refill(self) -> bool:
        remaining = len(self._buffer) - self._position
        if remaining > limits.LINE_BYTES:
            raise _too_long(self._line)
        if more := self._text.read(max(_CHUNK, remaining)):
            self._buffer, self._position = self._buffer[self._position :] + more, 0
        return bool(more)
