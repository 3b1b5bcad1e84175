"""Triton is a large download, so these run in an environment of its own."""

import json
import sys
from pathlib import Path

import pytest

from support.triton_kernels import run_with_triton

HERE = Path(__file__).parent


@pytest.mark.full
@pytest.mark.timeout(1200)
def test_the_interpreter_gives_the_right_results():
    printed = run_with_triton("-m", "pytest", "-q", HERE / "test_kernels.py", interprets=True)
    assert " passed" in printed


@pytest.mark.full
def test_every_kernel_compiles_and_fits_on_an_h100_and_an_mi300():
    found = json.loads(run_with_triton(HERE / "compile_kernels.py", interprets=False))
    for chip, shared_bytes in {"sm_90": 227 * 1024, "gfx942": 64 * 1024}.items():
        assert len(found[chip]) == 5 and max(found[chip].values()) <= shared_bytes, found


def test_without_triton_the_plain_path_is_used_and_the_log_says_why(load, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    decoder = load("torch", "llama").stepper._decoder
    decoder.use_kernels()
    assert decoder.path == "plain" and "Triton is missing" in "".join(capsys.readouterr())
