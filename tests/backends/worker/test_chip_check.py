"""The benchmarks for a chip, which have to work the first time that somebody has one."""

import importlib
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

ROOT = Path(__file__).parents[3]
ON_GPU = SimpleNamespace(device="gpu", size="8b", dtype="bfloat16", shrink=1, bandwidth=None)

_STAGE = """
import os, time

def run(cases):
    yield "loaded", True
    for case in cases:
        if case == "crash":
            os._exit(1)
        if case == "hang":
            time.sleep(600)
        yield case, os.getpid()
"""


@pytest.fixture
def chip(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    return importlib.import_module("benchmarks.workers.worker_chip")


@pytest.fixture
def backfill(chip):
    return importlib.import_module("benchmarks.workers.worker_backfill")


@pytest.fixture
def stage(monkeypatch, tmp_path):
    (tmp_path / "faulty_stage.py").write_text(_STAGE)
    monkeypatch.syspath_prepend(tmp_path)
    return importlib.import_module("faulty_stage").run


def benchmark(*arguments):
    command = [sys.executable, "-m", "benchmarks", *arguments]
    return subprocess.run(command, capture_output=True, text=True, cwd=ROOT)


@pytest.mark.full
def test_the_check_passes_a_sound_worker_and_fails_a_wrong_one(chip, tmp_path):
    options = SimpleNamespace(size="tiny", device="cpu", dtype="float32", shrink=8, threads=None)
    folder, case = str(tmp_path), chip.Case("logprobs", 2, 12)
    list(chip.stages.write_weights(folder, options))
    sound = dict(chip.stages.run_engine(folder, "torch", options, [case]))[case].samples
    samples = {
        "sound": sound,
        "picks": [it._replace(answer=[it.answer[0] ^ 1], logprobs=[]) for it in sound],
        "scores": [it._replace(logprobs=it.logprobs[::-1]) for it in sound],
    }
    errors = dict(chip.stages.run_reference(folder, options, samples))
    assert [name for name in samples if chip.is_right(name, [errors[name]], "float32")] == ["sound"]


def test_a_case_that_transformers_did_not_reach_fails_the_check(chip):
    exact = chip.stages.Errors([0], [0])
    assert chip.is_right("torch", [exact], "float32")
    assert not chip.is_right("torch", [exact, None], "float32")


def test_the_rate_counts_only_the_time_in_which_every_sequence_decodes(chip):
    figure = chip.stages.decode_figure([[0, 10, 11, 12], [10, 11, 12, 50]], 100)
    assert (figure.value, figure.context_tokens) == (2, 102)


def test_a_decode_step_reads_the_matrices_and_the_cache_once(chip):
    shape = chip.SIZES["8b"]
    assert shape.step_bytes("bfloat16", 0) == pytest.approx(15.01e9, rel=1e-3)
    assert shape.step_bytes("bfloat16", 1) - shape.step_bytes("bfloat16", 0) == 128 << 10


@pytest.mark.parametrize(
    ("case", "value", "verdict"),
    [
        (("decode", 64, 1000), 6300, "met"),
        (("decode", 64, 1000), 6200, "MISSED"),
        (("prefill", 1, 8192), 31_000, "MISSED"),
        (("ttft", 1, 128), 11, "met"),
        (("ttft", 1, 128), 13, "MISSED"),
    ],
)
def test_a_figure_from_an_h100_is_judged_by_its_target(chip, case, value, verdict):
    case, figure = chip.Case(*case), chip.stages.Figure(value, 1000)
    target = chip.targets_of("torch", ON_GPU)[case]
    assert chip.judge(case, figure, target, 3350, ON_GPU)[-1] == verdict


def test_a_stage_with_no_figures_fails_the_check_and_keeps_its_rows(chip, capsys):
    assert not chip.report({"jax": {}}, {}, ON_GPU)
    assert "| 55% of the limit | NOT MEASURED |" in capsys.readouterr().out


def test_a_missing_package_is_named(chip, capsys):
    assert not chip.has_packages("http", ["json", "not_installed"])
    assert capsys.readouterr().out == "http: SKIPPED, since it needs not_installed\n"


def test_a_crash_loses_only_its_own_case(chip, stage, capsys):
    results = chip.measure_cases("torch", 60, stage, ["first", "crash", "last"])
    assert list(results) == ["loaded", "first", "last"] and results["first"] != results["last"]
    assert "torch: FAILED" in capsys.readouterr().out


def test_a_stage_that_hangs_ends_at_its_limit(chip, stage, capsys):
    started = time.monotonic()
    assert "hang" not in chip.measure_cases("torch", 0.5, stage, ["hang", "last"])
    assert time.monotonic() - started < 30 and "RAN OUT OF TIME" in capsys.readouterr().out


def test_the_best_limit_is_the_kindest_to_chat_that_does_not_starve_the_job(backfill):
    def result(median_ms, seconds):
        return backfill.Result(100, median_ms, 0, 0, seconds)

    sweep = {12: result(90, 101), 8: result(30, 130), 4: result(20, 200)}
    assert backfill.best_limit(sweep, unlimited_seconds=100) == 8
    assert backfill.best_limit(sweep, unlimited_seconds=50) == 12


@pytest.mark.full
def test_the_whole_command_checks_and_times_both_workers():
    result = benchmark("worker-chip", "--device=cpu", "--shrink=64")
    assert result.returncode == 0, result.stdout + result.stderr
    assert "torch agrees" in result.stdout and "jax agrees" in result.stdout
    assert "| http | decode, 128 x 15 tokens |" in result.stdout


@pytest.mark.full
def test_chat_beside_a_job_is_compared_with_the_best_limit():
    result = benchmark("worker-backfill", "--size=tiny", "--slots=4", "--seconds=2")
    for row in ("| idle |", "| no limit |", "| router |", ", the best |"):
        assert row in result.stdout, result.stdout + result.stderr
