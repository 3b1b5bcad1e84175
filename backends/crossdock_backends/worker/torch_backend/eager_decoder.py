"""Runs a whole step as one forward pass with no padded tokens, or as a CUDA graph."""

from collections.abc import Callable

import torch
from torch import Tensor

from crossdock_backends.worker.runner import Chunk, Limits, Picked, Picks
from crossdock_backends.worker.torch_backend.attention.flash import FlashAttention, FlashPages
from crossdock_backends.worker.torch_backend.attention.grouped import GroupedAttention
from crossdock_backends.worker.torch_backend.batch import Batch, lay_out, padding
from crossdock_backends.worker.torch_backend.cuda_graphs import DecodeGraphs, waits_for_device
from crossdock_backends.worker.torch_backend.paged_model import PagedModel
from crossdock_backends.worker.torch_backend.picking import Needs, Picker, as_picked, settings_of
from crossdock_backends.worker.torch_backend.transfer import download, upload, upload_all


class EagerDecoder:
    """The `Decoder` for torch with dynamic shapes."""

    compilations = 0

    def __init__(self, model: PagedModel, limits: Limits, *, flash: FlashPages | None) -> None:
        self._model = model
        self._flash = flash
        self._picker = Picker(limits.max_batch, model.vocab_size, model.device)
        self._graphs: DecodeGraphs | None = None
        self.limits = limits
        self.vocab_size = model.vocab_size
        self.runs_ahead = model.device.type != "cpu"
        self.take_seat = self._picker.take_seat

    @torch.inference_mode()
    def warm_up(self) -> None:
        for size in (min(8, self.limits.max_model_len), 1):
            self._logits([padding(size)], None)
        # Some models branch on a tensor's value, which a graph cannot record.
        if self._flash and not waits_for_device(lambda: self._logits([padding()], None)):
            self._graphs = DecodeGraphs(self._model, self.limits, self._picker.last, self._flash)

    @torch.inference_mode()
    def launch(
        self, chunks: list[Chunk], picks: Picks, interrupted: Callable[[], bool]
    ) -> Callable[[], Picked]:
        device, rows = self._model.device, len(picks.draw)
        logits = self._logits(chunks, interrupted)
        picked = self._picker.pick(
            logits[:rows],
            upload(settings_of(picks), device),
            None if picks.masks is None else upload(picks.masks, device),
            Needs.of(picks, self.vocab_size),
        )
        self._picker.last[:rows] = picked[0]
        wait = download(picked)
        return lambda: as_picked(wait())

    def _logits(self, chunks: list[Chunk], interrupted: Callable[[], bool] | None) -> Tensor:
        if self._graphs and self._graphs.hold(chunks):
            return self._graphs.logits(chunks)
        device = self._model.device
        attention = (
            FlashAttention(chunks, device, self._flash)
            if self._flash
            else GroupedAttention(chunks, device)
        )
        batch = Batch(*upload_all(lay_out(chunks, attention.order), device))
        return self._model.logits(batch, self._picker.last, attention, interrupted)
