import pytest
import torch

from crossdock_backends.worker.errors import WorkerError
from crossdock_backends.worker.torch_backend.backend import find_device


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


@pytest.mark.parametrize(("name", "cause"), [("gemma2", "soft-capped"), ("bloom", "cannot run")])
def test_a_model_that_would_give_wrong_answers_is_refused(load, name, cause):
    with pytest.raises(WorkerError, match=cause):
        load("torch", name)
