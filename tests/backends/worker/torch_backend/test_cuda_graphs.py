"""The CUDA path. Without a GPU, its kernel and its recorder are replaced, and all else is real."""

from itertools import pairwise

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.library import _scoped_library

from backends.worker.reference import assert_scores_match, mixed_answers
from crossdock_backends.worker.torch_backend import cuda_graphs, eager_decoder
from crossdock_backends.worker.torch_backend.attention import flash

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def plain_flash(query, key, value, query_starts, key_starts, most_queries, most_keys, *_, **named):
    """What FlashAttention documents: the mask is aligned with the last query and the last key."""
    lengths, left, right = (
        named[it] for it in ("seqused_k", "window_size_left", "window_size_right")
    )
    assert {it.dtype for it in (query_starts, key_starts, lengths)} == {torch.int32}
    assert {it.stride(-1) for it in (query, key, value)} == {1}
    assert query_starts[-1] == len(query) and key_starts[-1] <= len(key)
    parts = []
    for (start, end), first, length in zip(
        pairwise(query_starts.tolist()), key_starts.tolist()[:-1], lengths.tolist(), strict=True
    ):
        assert 0 < end - start <= most_queries and length <= most_keys
        behind = torch.arange(length - (end - start), length)[:, None] - torch.arange(length)
        seen = ((behind <= left) | (left < 0)) & ((behind >= -right) | (right < 0))
        own = query[start:end], key[first : first + length], value[first : first + length]
        mixed = torch.nn.functional.scaled_dot_product_attention(
            *(it.transpose(0, 1) for it in own), seen, scale=named["scale"], enable_gqa=True
        )
        parts.append(mixed.transpose(0, 1))
    return torch.cat(parts), *(torch.empty(0) for _ in range(4))


@pytest.fixture
def replays(monkeypatch):
    replayed = []

    class Tracer:
        """Like a graph, a trace fixes every Python value and refuses to read a tensor's."""

        def record(self, run):
            trace = make_fx(run)()
            return lambda: (replayed.append(trace), trace())

    monkeypatch.setattr(eager_decoder, "waits_for_device", lambda run: False)
    monkeypatch.setattr(cuda_graphs, "Recorder", Tracer)
    with _scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", plain_flash, "CPU")
        yield replayed


def test_the_cuda_path_agrees_with_transformers_and_with_the_cpu_path(load, tiny, request):
    expected = mixed_answers(load("torch", "qwen2-one-window"))
    replays = request.getfixturevalue("replays")
    model = load("torch", "qwen2-one-window", step_tokens=24, max_batch=3)
    eager = model.stepper._decoder
    # Small, so that steps meet several buckets, and some are too large for any.
    bounds = flash.FlashPages(min_per_graph=8, max_per_call=14)
    model.stepper._decoder = eager_decoder.EagerDecoder(eager._model, eager.limits, flash=bounds)
    model.stepper._decoder.warm_up()
    model.stepper._decoder.runs_ahead = True
    assert_scores_match(model, tiny("qwen2-one-window"))
    assert mixed_answers(model) == expected
    assert len(set(replays)) > 3


@needs_cuda
@pytest.mark.parametrize("name", ["llama", "qwen2-one-window", "gpt2"])
def test_on_a_gpu_the_kernel_and_the_graphs_stay_close_to_transformers(load, tiny, name):
    model = load("torch", name, device="gpu", dtype="float16", step_tokens=24, kv_tokens=2048)
    assert model.stepper._decoder._graphs or torch.cuda.get_device_capability() < (8, 0)
    assert_scores_match(model, tiny(name), tolerance=0.05)


@needs_cuda
def test_on_a_gpu_float32_gives_the_cpus_answers(load):
    model = load("torch", "llama", device="gpu", dtype="float32", kv_tokens=2048)
    assert mixed_answers(model) == mixed_answers(load("torch", "llama"))


@needs_cuda
def test_on_a_gpu_a_wait_is_noticed():
    ones = torch.ones(1, device="cuda")
    assert cuda_graphs.waits_for_device(ones.item)
    assert not cuda_graphs.waits_for_device(ones.exp)
