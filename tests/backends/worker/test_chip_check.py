"""The worker-chip benchmark, which has to work the first time that somebody has a chip."""

import importlib
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

ROOT = Path(__file__).parents[3]


@pytest.fixture
def chip(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    return importlib.import_module("benchmarks.workers.worker_chip")


def test_the_check_passes_a_sound_worker_and_fails_a_wrong_one(chip, tmp_path):
    options = SimpleNamespace(
        size="tiny", device="cpu", dtype="float32", batch=2, tokens=12, bandwidth=1
    )
    chip.stages.write_model(tmp_path, options)
    sound = chip.stages.run_worker(str(tmp_path), "torch", options)
    runs = {
        "sound": sound,
        "picks": sound._replace(timed=[[*row[:-1], row[-1] ^ 1] for row in sound.timed]),
        "scores": sound._replace(scored=[(row, own[::-1]) for row, own in sound.scored]),
    }
    errors, _ = chip.stages.run_plain(tmp_path, runs, options)
    assert [name for name in runs if chip.is_right(name, errors[name], "float32")] == ["sound"]


def test_the_rate_counts_only_the_time_in_which_every_sequence_writes(chip):
    assert chip.stages.decode_rate([[0, 10, 11, 12], [10, 11, 12, 50]]) == 2


def test_a_stage_that_hangs_or_fails_is_reported(chip, capsys):
    assert chip.apart("slow", 0.1, time.sleep, 600) is None
    assert chip.apart("broken", 60, sys.exit, 1) is None
    report = capsys.readouterr().out
    assert "slow: RAN OUT OF TIME" in report and "broken: FAILED" in report


@pytest.mark.full
def test_the_whole_command_checks_and_times_both_workers():
    command = [sys.executable, "-m", "benchmarks", "worker-chip", "--device=cpu", "--size=tiny"]
    report = subprocess.run(command, capture_output=True, text=True, cwd=ROOT).stdout
    for framework in ("torch", "jax"):
        assert f"crossdock {framework} agrees" in report and f"| crossdock {framework} |" in report
    assert "| transformers continuous batching |" in report and "Bandwidth limit: " in report
