"""Runs a whole step as one forward pass with no padded tokens."""

from collections.abc import Callable

import torch

from crossdock_backends.worker.runner import SCRATCH_PAGE, Chunk, Floats, Limits, pages_for
from crossdock_backends.worker.torch_backend.batch import Group, lay_out
from crossdock_backends.worker.torch_backend.paged_model import PagedModel


class EagerDecoder:
    compilations = 0

    def __init__(self, model: PagedModel, limits: Limits) -> None:
        self._model = model
        self.limits = limits
        # One more attention call costs about as much as reading this many pages of padding.
        self._pages_per_call = 24 if model.device.type == "cpu" else 1024

    def warm_up(self) -> None:
        for size in (min(8, self.limits.max_model_len), 1):
            self.run([Chunk([0] * size, 0, [SCRATCH_PAGE], 1)], lambda: False)

    def run(self, chunks: list[Chunk], interrupted: Callable[[], bool]) -> list[Floats]:
        groups = group_chunks(chunks, self._pages_per_call)
        wanted: list[int] = []
        rows_of: dict[int, slice] = {}
        end = 0
        for chunk in (chunk for group in groups for chunk in group.chunks):
            end += len(chunk.tokens)
            rows_of[id(chunk)] = slice(len(wanted), len(wanted) + chunk.outputs)
            wanted += range(end - chunk.outputs, end)
        device = self._model.device
        with torch.inference_mode():
            keep = torch.tensor(wanted or [0], device=device)
            logits = self._model.logits(lay_out(groups, device), keep, interrupted).cpu().numpy()
        return [logits[rows_of[id(chunk)]] for chunk in chunks]


def group_chunks(chunks: list[Chunk], pages_per_call: int) -> list[Group]:
    """Prompt chunks attend alone; single tokens attend together where their lengths are close."""
    groups = [
        Group([chunk], 1, len(chunk.tokens), pages_for(chunk.end))
        for chunk in chunks
        if len(chunk.tokens) > 1
    ]
    singles = sorted((it for it in chunks if len(it.tokens) == 1), key=lambda it: -it.end)
    while singles:
        pages = pages_for(singles[0].end)
        rows = len(singles)
        for cut, chunk in enumerate(singles):
            if (pages - pages_for(chunk.end)) * (len(singles) - cut) > pages_per_call:
                rows = cut
                break
        groups.append(Group(singles[:rows], rows, 1, pages))
        singles = singles[rows:]
    return groups
