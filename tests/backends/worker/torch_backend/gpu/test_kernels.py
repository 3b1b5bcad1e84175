"""The GPU path on a GPU, or else in Triton's interpreter, where only the recorder is replaced."""

import os
import random

import pytest
import structlog
import torch

from backends.worker.reference import assert_scores_match, mixed_answers
from backends.worker.tiny_models import LLAMA_FAMILY
from crossdock_backends.worker.runner import PAGE_TOKENS, Chunk, pages_for
from crossdock_backends.worker.torch_backend import backend
from crossdock_backends.worker.torch_backend.attention.grouped import GroupedAttention
from crossdock_backends.worker.torch_backend.transfer import upload_all
from support.triton_kernels import decode_step_counts

IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
if not (IS_INTERPRETED or torch.cuda.is_available()):
    pytest.skip("test_without_a_gpu.py runs these in Triton's interpreter", allow_module_level=True)

from crossdock_backends.worker.torch_backend.gpu import attention, kernels, paths, steps  # noqa: E402

DEVICE = torch.device("cpu" if IS_INTERPRETED else "cuda")


@pytest.fixture
def on_kernels(load, monkeypatch):
    class Rerun:
        """A replay sees only what the recording saw, and the input buffer's new content."""

        def record(self, run):
            return run

    if IS_INTERPRETED:
        monkeypatch.setattr(backend, "pack_linears", lambda model, dtype: None)
        monkeypatch.setattr(steps, "Recorder", Rerun)
        monkeypatch.setattr(steps, "waits_for_device", lambda run: False)
        # The interpreter is slow, so it gets few programs and a short check.
        monkeypatch.setattr(attention, "_PROGRAMS", 4)
        monkeypatch.setattr(paths, "_CHECKED_TOKENS", 24)

    def model(name, **options):
        device = "cpu" if IS_INTERPRETED else "gpu"
        loaded = load("torch", name, device=device, dtype="float32", kv_tokens=2048, **options)
        if IS_INTERPRETED:
            loaded.stepper._decoder.use_kernels()
            loaded.stepper._decoder.runs_ahead = True
        return loaded

    return model


@pytest.mark.parametrize(("heads", "kv_heads", "size"), [(4, 4, 8), (14, 2, 24), (32, 1, 64)])
@pytest.mark.parametrize("window", [None, 1, 70])
def test_the_kernel_agrees_with_plain_attention(heads, kv_heads, size, window, monkeypatch):
    monkeypatch.setattr(attention, "_SPLITS", (8, 8))
    spans = [(0, 1), (700, 1), (16, 1), (0, 5), (130, 41)]
    pages = random.Random(0).sample(range(1, 80), 79)
    chunks = [
        Chunk([0] * count, start, [pages.pop() for _ in range(pages_for(start + count))], 1)
        for start, count in spans
    ]
    plain = GroupedAttention(chunks, DEVICE)
    torch.manual_seed(0)
    cache = torch.randn(80, PAGE_TOKENS, 2, kv_heads, size, device=DEVICE)
    queries = 3 * torch.randn(heads, 49, size, device=DEVICE).transpose(0, 1)
    blocks = attention.Blocks.fitting(4 * size, heads // kv_heads)
    tiles = upload_all(attention.lay_out_tiles(plain.order, blocks), DEVICE)
    mixed = attention.PagedAttention(blocks, *tiles)(queries, cache, window, 0.2)
    expected = plain(queries.contiguous(), cache, window, 0.2)
    torch.testing.assert_close(mixed, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", [*LLAMA_FAMILY, "gpt2", "gemma3"])
def test_each_architecture_matches_transformers(on_kernels, tiny, name):
    model = on_kernels(name, step_tokens=100, max_batch=5)
    kind = "fused" if name in LLAMA_FAMILY else "kernel"
    assert model.stepper._decoder.path == f"{kind} with graphs"
    assert_scores_match(model, tiny(name), tolerance=1e-3)


def test_graphs_of_decode_and_of_mixed_steps_give_the_plain_paths_answers(on_kernels, load):
    model = on_kernels("qwen2-one-window", step_tokens=24, max_batch=3)
    assert mixed_answers(model) == mixed_answers(load("torch", "qwen2-one-window"))


@pytest.mark.parametrize(
    ("owner", "name", "fault", "path"),
    [
        (kernels, "gated_silu", lambda merged: merged.chunk(2, 1)[1], "kernel with graphs"),
        (steps.GraphSteps, "_record", lambda *_: 1 / 0, "fused"),
        (attention.PagedAttention, "__call__", lambda _, queries, *rest: queries * 0, "plain"),
    ],
)
def test_a_path_that_fails_its_check_gives_way(on_kernels, monkeypatch, owner, name, fault, path):
    monkeypatch.setattr(owner, name, fault)
    with structlog.testing.capture_logs() as lines:
        model = on_kernels("llama", max_batch=2)
    assert model.stepper._decoder.path == lines[-1]["path"] == path
    assert lines[0]["event"] == "gpu_path_failed" and lines[0]["cause"]


@pytest.mark.skipif(not IS_INTERPRETED, reason="the interpreter counts the loads")
def test_a_decode_step_has_few_operations_and_loads_each_key_and_value_once():
    operations, loads = decode_step_counts()
    assert operations["_attend"] == 32 and sum(operations.values()) < 450, operations
    assert loads == 1


@pytest.mark.skipif(IS_INTERPRETED, reason="needs a GPU")
@pytest.mark.parametrize("name", ["llama", "qwen3-yarn", "gpt2"])
def test_sixteen_bits_stay_close_to_transformers(load, tiny, name):
    model = load("torch", name, device="gpu", dtype="float16", step_tokens=24, kv_tokens=2048)
    assert model.stepper._decoder.path.endswith("with graphs")
    assert_scores_match(model, tiny(name), tolerance=0.05)


@pytest.mark.skipif(IS_INTERPRETED, reason="needs a GPU")
def test_a_wait_for_the_device_is_noticed():
    ones = torch.ones(1, device="cuda")
    assert steps.waits_for_device(ones.item) and not steps.waits_for_device(ones.exp)
