"""Takes an engine's events as they arrive, without waking a task."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from crossdock_backends.connection import Exchange
from crossdock_backends.failures import Disconnected, EngineFailure
from crossdock_backends.streams import StreamJudge
from crossdock_router.calls.resuming.transcript import Transcript
from crossdock_router.fleet.endpoint import Attempt
from crossdock_router.fleet.slots import Preempted, Reservation


class Sink(Protocol):
    """Where an edge takes a stream's events."""

    def open(self, set_paused: Callable[[bool], None]) -> None:
        """Comes before each attempt's first event. Call `set_paused` if the reader falls behind."""

    def send(self, events: bytes, /) -> None:
        """Whole events, each with its blank line."""

    def keep_alive(self) -> None:
        """More is to come."""


@dataclass(slots=True, eq=False)
class EngineStream:
    """With no sink, the transcript puts the answer together."""

    _reservation: Reservation
    _attempt: Attempt
    _sink: Sink | None
    _transcript: Transcript | None
    judge: StreamJudge

    def feed(self, data: bytes | None) -> bool:
        """None marks the end of the stream. Says whether the answer has moved on."""
        if data is not None and (events := self.judge.shortcut(data)) is not None:
            if events and self._sink:
                self._sink.send(events)
            return True
        judge, attempt = self.judge, self._attempt
        progress = judge.progress
        events = judge.end() if data is None else judge.feed(data)
        work, transcript = self._reservation.work, self._transcript
        if attempt.output_at is None and (events or (transcript and transcript.has_written)):
            self._open()
        if work.resumable and transcript and not transcript.can_go_on():
            self._reservation.cannot_resume()
        if self._sink and events:
            self._sink.send(events)
        elif self._sink and judge.kept_alive and attempt.output_at is not None:
            self._sink.keep_alive()
        if judge.done and (exchange := self._reservation.exchange):
            # The HTTP message normally ends at once, and then its connection can be used again.
            exchange.patience = 0.0
            if judge.failure is not None or (transcript and transcript.ended):
                exchange.fail(judge.failure or Disconnected("A stop string ended the answer."))
        return judge.progress != progress

    def _open(self) -> None:
        assert self._reservation.exchange is not None
        self._attempt.output_at = time.time()
        self._reservation.first_token()
        if self._sink:
            self._attempt.first_token_at = self._attempt.output_at
            self._sink.open(self._reservation.exchange.set_paused)

    async def finish(self, exchange: Exchange) -> None:
        """Returns at once if the engine's answer is no stream."""
        try:
            await exchange.done
        except (Disconnected, Preempted):
            if not self.judge.complete:
                raise
        else:
            if not exchange.streamed:
                return
            self.feed(None)
        if self.judge.failure is not None:
            raise self.judge.failure
        if not self.judge.complete:
            raise EngineFailure("The engine ended the stream with no finish reason.")
