"""Shows what the simulator is doing: a spinner on a terminal, and otherwise a line now and then."""

import time
from typing import Self

from rich.console import Console
from rich.text import Text

from crossdock_policies.sim.baselines import Strategy
from crossdock_policies.sim.sizing import Counts
from crossdock_router.cli.simulate.report import fleet_words

_SECONDS_BETWEEN_LINES = 10


class Progress:
    """A status line on standard error that names the current replay."""

    def __init__(self) -> None:
        self._console = Console(stderr=True, highlight=False, soft_wrap=True)
        self._status = self._console.status("Preparing the work")
        self._stage, self._replays = "Simulating", 0
        self._began = self._printed = time.monotonic()

    def __enter__(self) -> Self:
        self._status.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._status.stop()

    def on_stage(self, stage: str) -> None:
        self._stage = stage

    def on_replay(self, strategy: Strategy, counts: Counts) -> None:
        self._replays += 1
        now = time.monotonic()
        doing = f"replay {self._replays}, {strategy.name} on {fleet_words(counts)}"
        line = Text(f"{self._stage}: {doing} ({now - self._began:.0f} s)")
        self._status.update(line)
        if not self._console.is_terminal and now - self._printed >= _SECONDS_BETWEEN_LINES:
            self._printed = now
            self._console.print(line)
