from types import SimpleNamespace

import jax.numpy as jnp
import pytest
from structlog.testing import capture_logs

from backends.worker.jax_backend.lowering import H100, lowered, shaped_step
from crossdock_backends.worker.jax_backend import backend, step
from crossdock_backends.worker.jax_backend.attention import PlainAttention
from crossdock_backends.worker.jax_backend.gpu_attention import GpuAttention, checked

pytestmark = pytest.mark.filterwarnings("ignore:The Pallas Triton backend is deprecated")


def sizes(heads=2, kv_heads=1, dtype="float32", windows=(None,)):
    shape = {"heads": heads, "kv_heads": kv_heads, "head_size": 16, "layers": len(windows)}
    return SimpleNamespace(dtype=jnp.dtype(dtype), windows=windows, **shape)


@pytest.mark.full
@pytest.mark.parametrize(
    "model",
    [sizes(8, 2, windows=(None, 20, 100)), sizes(7, 1, "bfloat16"), sizes(3, 3, "float16", (64,))],
)
def test_the_kernel_agrees_with_plain_attention(model):
    kernel = GpuAttention(model, interpret=True)
    with capture_logs() as logs:
        assert checked(kernel, PlainAttention(model, on_cpu=True), model) is kernel, logs


def test_a_kernel_that_does_not_build_gives_way_to_plain_attention():
    with capture_logs() as logs:  # Pallas builds no kernel for a CPU.
        assert type(backend.choose_attention(sizes(), "gpu")) is PlainAttention
    assert [line["event"] for line in logs] == ["gpu_path_failed", "gpu_path"]


@pytest.mark.parametrize("wrong", [0, jnp.nan])
def test_a_kernel_with_wrong_results_gives_way_to_plain_attention(wrong, monkeypatch):
    monkeypatch.setattr(GpuAttention, "_mix", lambda *given: given[-1] * wrong)
    with capture_logs() as logs:
        assert type(backend.choose_attention(sizes(), "gpu")) is PlainAttention
    assert "differs" in logs[0]["cause"]


@pytest.mark.full
def test_a_model_with_the_kernel_matches_transformers(load, tiny, monkeypatch):
    from backends.worker.reference import assert_scores_match

    monkeypatch.setattr(
        backend, "choose_attention", lambda model, kind: GpuAttention(model, interpret=True)
    )
    # As on a GPU, short steps have their layers unrolled and long ones do not.
    monkeypatch.setattr(backend, "Step", lambda *given: step.Step(*given[:4], unrolled_tokens=4))
    assert_scores_match(load("jax", "qwen2-one-window"), tiny("qwen2-one-window"))


def test_a_llama_8b_step_lowers_for_cuda():
    decode, prefill = (lowered(*shaped_step(H100), count) for count in (4, 2048))
    assert decode.count("triton") >= 2 and prefill.count("triton") >= 2
    # In decode, none of the four projections chooses among the layers' weights at run time.
    assert decode.count("stablehlo.case") == prefill.count("stablehlo.case") - 4
