"""Picks tokens on the host, for a decoder that returns logits."""

from collections.abc import Callable
from typing import Any

import numpy as np

from crossdock_backends.worker.host_picker import HostPicker
from crossdock_backends.worker.runner import Chunk, Picked, Picks


class OnHost(HostPicker):
    runs_ahead = False

    def __init__(self, decoder: Any, vocab_size: int) -> None:
        super().__init__()
        self.inner, self.vocab_size, self.limits = decoder, vocab_size, decoder.limits

    @property
    def compilations(self) -> int:
        return int(self.inner.compilations)

    def warm_up(self) -> None:
        self.inner.warm_up()

    def launch(
        self, chunks: list[Chunk], picks: Picks, interrupted: Callable[[], bool]
    ) -> Callable[[], Picked]:
        rows = [each.reshape(-1, self.vocab_size) for each in self.inner.run(chunks, interrupted)]
        return lambda: self.pick(np.concatenate(rows), picks)
