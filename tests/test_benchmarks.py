import subprocess
import sys
from pathlib import Path

import pytest


def benchmarks(*arguments):
    command = [sys.executable, "-m", "benchmarks", *arguments]
    return subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[1])


def listed():
    return [line.split()[0] for line in benchmarks().stdout.splitlines() if line.startswith("  ")]


def test_the_runner_lists_each_benchmark_once_and_no_helper():
    names = listed()
    assert {"gateway", "scenarios", "small-jobs", "worker-chip"} <= set(names)
    assert len(set(names)) == len(names) and "contenders" not in names


def test_an_unknown_name_fails_and_says_where_the_names_are():
    result = benchmarks("nothing")
    assert result.returncode == 1 and "`python -m benchmarks` lists them" in result.stderr


@pytest.mark.full
def test_every_benchmark_imports_and_explains_itself():
    for name in listed():
        result = benchmarks(name, "--help")
        assert result.stdout.startswith(f"usage: python -m benchmarks {name}"), result.stderr
