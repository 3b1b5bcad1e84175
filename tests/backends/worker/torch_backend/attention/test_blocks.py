import torch

from backends.worker.torch_backend.attention.memory import attention_for, peak_bytes
from crossdock_backends.worker.runner import PAGE_TOKENS, Chunk


def test_a_long_sequence_adds_rounds_for_its_own_tokens_and_no_memory():
    sizes = {"heads": 4, "kv_heads": 2, "size": 64}
    short_rounds, short_peak = peak_bytes([256] * 8, 1, **sizes)
    long_rounds, long_peak = peak_bytes([256] * 7 + [8192], 1, **sizes)
    assert (short_rounds, long_rounds) == (1, 5)
    assert 8 * 256 * 512 < long_peak < 1.2 * short_peak


def test_an_overflow_left_in_the_cache_reaches_no_other_sequence():
    cache = torch.full((3, PAGE_TOKENS, 2, 1, 8), torch.nan)
    cache[2, :5] = 3
    mixed = attention_for([Chunk([0], 4, [2], 1)])(torch.ones(1, 2, 8), cache, None, 1.0)
    assert mixed.unique().tolist() == [3]
