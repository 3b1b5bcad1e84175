from types import SimpleNamespace

import pytest
import torch

from crossdock_backends.worker.errors import WorkerError
from crossdock_backends.worker.torch_backend.backend import device_name, find_device, free_bytes


def pretend_accelerator(monkeypatch, kind):
    device = kind and torch.device(kind)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available: device)
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 1 if kind else 0)


@pytest.mark.parametrize(
    ("present", "asked", "found"),
    [(None, "auto", "cpu"), ("cuda", "auto", "cuda"), ("cuda", "gpu:0", "cuda:0")],
)
def test_the_best_device_is_found(monkeypatch, present, asked, found):
    pretend_accelerator(monkeypatch, present)
    assert find_device(asked) == torch.device(found)


@pytest.mark.parametrize(("present", "asked"), [(None, "gpu"), ("cuda", "tpu"), ("cuda", "gpu:1")])
def test_an_absent_device_is_an_error(monkeypatch, present, asked):
    pretend_accelerator(monkeypatch, present)
    with pytest.raises(WorkerError, match=f"--device {asked} is not available"):
        find_device(asked)


def test_a_worker_on_a_tpu7x_counts_on_half_of_the_chip_and_says_so(monkeypatch):
    chip = SimpleNamespace(
        name="TPU v7x", devices_per_chip=2, hbm_bytes_per_chip=192, hbm_bytes_per_device=96
    )
    module = SimpleNamespace(get_device_properties=lambda index: chip)
    monkeypatch.setattr(torch, "get_device_module", lambda device: module)
    device = SimpleNamespace(type="tpu", index=1)
    assert device_name(device) == "TPU v7x, 1 of the chip's 2 devices"
    assert free_bytes(device, weight_bytes=16) == 80


@pytest.mark.parametrize(("name", "cause"), [("gemma2", "soft-capped"), ("bloom", "cannot run")])
def test_a_model_that_would_give_wrong_answers_is_refused(load, name, cause):
    with pytest.raises(WorkerError, match=cause):
        load("torch", name)
