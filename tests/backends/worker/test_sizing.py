import pytest

from crossdock_backends.worker.errors import WorkerError
from crossdock_backends.worker.settings import Settings
from crossdock_backends.worker.sizing import choose_dtype, choose_limits


def limits(device="cpu", free_bytes=None, **options):
    return choose_limits(Settings("torch", "m", **options), device, 100_000, 1 << 20, free_bytes)


@pytest.mark.parametrize(
    ("device", "stored", "has_bfloat16", "chosen"),
    [
        ("cpu", "bfloat16", True, "float32"),
        ("gpu", "float32", True, "bfloat16"),
        ("gpu", "float16", True, "float16"),
        ("gpu", "bfloat16", False, "float32"),
        ("tpu", "float16", True, "bfloat16"),
    ],
)
def test_auto_dtype_never_narrows_the_range_of_a_checkpoint(device, stored, has_bfloat16, chosen):
    assert choose_dtype("auto", device, stored, has_bfloat16=has_bfloat16) == chosen


def test_the_default_context_shrinks_to_what_the_cache_holds():
    assert limits().max_model_len == 1024
    assert limits("gpu", free_bytes=10_000 << 20).max_model_len == 7000


def test_a_stated_context_grows_the_cache_on_a_cpu():
    assert limits(max_model_len=4096).kv_pages == 256


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_model_len": 100_001}, "model's 100000 positions"),
        ({"max_model_len": 500, "kv_tokens": 400}, "Raise --kv-tokens"),
        ({"max_batch": 8, "step_tokens": 4}, "at least --max-batch"),
    ],
)
def test_sizes_that_cannot_work_name_their_flags(options, message):
    with pytest.raises(WorkerError, match=message):
        limits(**options)
