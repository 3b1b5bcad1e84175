"""Server-sent events: from bytes in arbitrary pieces to whole events."""

import re

from crossdock_backends.failures import EngineFailure

MAX_EVENT_BYTES = 64 * 1024 * 1024
_COMMENTS = re.compile(rb"(?::[^\n]*\n)+")


class EventSplitter:
    """An incremental parser that cuts a byte stream into whole events."""

    __slots__ = ("_after_cr", "_max_event_bytes", "_pending")

    def __init__(self, max_event_bytes: int = MAX_EVENT_BYTES) -> None:
        self._max_event_bytes = max_event_bytes
        self._pending = bytearray()
        self._after_cr = False

    @property
    def between_events(self) -> bool:
        return not (self._pending or self._after_cr)

    def feed(self, data: bytes) -> list[bytes]:
        """The events that `data` completes, with LF line ends and no blank line."""
        if self._after_cr or b"\r" in data:
            data = self._to_lf(data)
        pending, events = self._pending, []
        if pending or b"\n" not in data:
            searched = max(0, len(pending) - 1)
            pending += data
            # An event may hold a long prompt's ids, and one byte is far quicker to find than two.
            line_end = pending.find(b"\n", searched)
            if line_end < 0 or (end := pending.find(b"\n\n", line_end)) < 0:
                if len(pending) > self._max_event_bytes:
                    raise EngineFailure("The engine sent an event larger than 64 MiB.")
                return []
            events, data = [bytes(pending[:end])], bytes(pending[end + 2 :])
            pending.clear()
        events += data.split(b"\n\n")
        if rest := events.pop():
            if _COMMENTS.fullmatch(rest):  # a keep-alive need not end in a blank line
                events.append(rest)
            else:
                pending += rest
        return events

    def end(self) -> list[bytes]:
        """A last event that lacked its blank line."""
        rest = bytes(self._pending)
        self._pending.clear()
        return [rest] if rest else []

    def _to_lf(self, data: bytes) -> bytes:
        if not data:
            return data
        split_crlf = self._after_cr and data.startswith(b"\n")
        self._after_cr = data.endswith(b"\r")
        return data[split_crlf:].replace(b"\r\n", b"\n").replace(b"\r", b"\n")


def parse_event(event: bytes) -> tuple[bytes, bytes]:
    """An event's name and data. Old llama.cpp's `error:` field counts as an `error` event."""
    if event.startswith(b"data: {") and b"\n" not in event:
        return b"", event[6:]
    name, data = b"", []
    for line in event.removeprefix(b"\xef\xbb\xbf").split(b"\n"):
        field, _, value = line.partition(b":")
        if field == b"data":
            data.append(value.removeprefix(b" "))
        elif field == b"event":
            name = value.strip()
        elif field == b"error":
            return b"error", value
    return name, b"\n".join(data).strip()
