"""Runs a whole step as one forward pass with no padded tokens, or as a CUDA graph."""

from collections.abc import Callable

import torch
from torch import Tensor

from crossdock_backends.worker.runner import Chunk, Limits, Picked, Picks, Sample
from crossdock_backends.worker.torch_backend.attention.grouped import GroupedAttention
from crossdock_backends.worker.torch_backend.batch import Batch, lay_out, padding
from crossdock_backends.worker.torch_backend.gpu.paths import Steps, fastest_steps
from crossdock_backends.worker.torch_backend.paged_model import PagedModel
from crossdock_backends.worker.torch_backend.picking import Needs, Picker
from crossdock_backends.worker.torch_backend.transfer import download, upload, upload_all


class EagerDecoder:
    """The `Decoder` for torch with dynamic shapes."""

    compilations = 0

    def __init__(self, model: PagedModel, limits: Limits) -> None:
        self._model = model
        self._picker = Picker(limits.max_batch, model.vocab_size, model.device)
        self._steps: Steps = self._plain_step
        self.path = "plain"
        self.limits = limits
        self.vocab_size = model.vocab_size
        self.runs_ahead = model.device.type != "cpu"
        self.take_seat = self._picker.take_seat

    @torch.inference_mode()
    def warm_up(self) -> None:
        for size in (min(8, self.limits.max_model_len), 1):
            self._steps([padding(size)], None)
        if self._model.device.type == "cuda":
            self.use_kernels()

    @torch.inference_mode()
    def use_kernels(self) -> None:
        found = fastest_steps(self._model, self.limits, self._picker.last, self._plain_step)
        self.path, self._steps = found

    @torch.inference_mode()
    def launch(self, chunks: list[Chunk], picks: Picks, interrupted: Callable[[], bool]) -> Sample:
        device, rows = self._model.device, picks.table.shape[1]
        logits = self._steps(chunks, interrupted)

        @torch.inference_mode()
        def sample() -> Callable[[], Picked]:
            picked = self._picker.pick(
                logits[:rows],
                upload(picks.table, device),
                None if picks.masks is None else upload(picks.masks, device),
                Needs.of(picks, self.vocab_size),
            )
            self._picker.last[:rows] = picked[0]
            wait = download(picked)
            return lambda: Picked(*wait())

        return sample

    def _plain_step(self, chunks: list[Chunk], interrupted: Callable[[], bool] | None) -> Tensor:
        device = self._model.device
        attention = GroupedAttention(chunks, device)
        batch = Batch(*upload_all(lay_out(chunks, attention.order), device))
        return self._model.logits(batch, self._picker.last, attention, interrupted)
