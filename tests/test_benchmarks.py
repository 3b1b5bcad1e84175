import subprocess
import sys
from pathlib import Path

# One process asks them all, so that each framework is imported only once.
HELP_OF_ALL = """
import contextlib
from benchmarks.__main__ import find_benchmarks, run
for name, benchmark in find_benchmarks().items():
    with contextlib.suppress(SystemExit):
        run(name, benchmark, ["--help"])
"""


def python(*arguments):
    command = [sys.executable, *arguments]
    return subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[1])


def benchmarks(*arguments):
    return python("-m", "benchmarks", *arguments)


def listed():
    return [line.split()[0] for line in benchmarks().stdout.splitlines() if line.startswith("  ")]


def test_the_runner_lists_each_benchmark_once_and_no_helper():
    names = listed()
    assert {"gateway", "scenarios", "small-jobs", "worker-chip"} <= set(names)
    assert len(set(names)) == len(names) and "contenders" not in names


def test_an_unknown_name_fails_and_says_where_the_names_are():
    result = benchmarks("nothing")
    assert result.returncode == 1 and "`python -m benchmarks` lists them" in result.stderr


def test_every_benchmark_imports_and_explains_itself():
    result = python("-c", HELP_OF_ALL)
    for name in listed():
        assert f"usage: python -m benchmarks {name} " in result.stdout, result.stderr
