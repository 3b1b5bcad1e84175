"""Copies between the host and the device that do not wait for the steps before them."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from crossdock_backends.worker.runner import Ints


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    host = torch.from_numpy(array)
    if device.type == "cuda":
        return host.pin_memory().to(device, non_blocking=True)
    return host.to(device)


def upload_all(vectors: Sequence[Ints], device: torch.device) -> Sequence[Tensor]:
    """The arrays as tensors on the device, sent in one copy."""
    parts: Sequence[Tensor] = upload(np.concatenate(vectors), device).split(list(map(len, vectors)))
    return parts


def download(tensors: Sequence[Tensor]) -> Callable[[], list[NDArray[Any]]]:
    """A function that waits for these tensors, and not for work launched after them."""
    if not tensors[0].is_cuda:
        return lambda: [tensor.cpu().numpy() for tensor in tensors]
    copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
    copied = torch.cuda.current_stream(tensors[0].device).record_event()

    def wait() -> list[NDArray[Any]]:
        copied.synchronize()
        return [copy.numpy() for copy in copies]

    return wait
