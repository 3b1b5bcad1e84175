"""Lists the benchmarks, or runs the one that is named."""

import argparse
import ast
import importlib
import sys
from pathlib import Path
from typing import NamedTuple

_COMMAND = "python -m benchmarks"


class Benchmark(NamedTuple):
    """A module that can be run, and the first line of its docstring."""

    subject: str
    module: str
    summary: str


def find_benchmarks() -> dict[str, Benchmark]:
    """The benchmarks by name. None is imported, since some load a framework or a model."""
    found = {}
    for path in sorted(Path(__file__).parent.glob("*/*.py")):
        tree = ast.parse(path.read_text())
        if any(isinstance(node, ast.FunctionDef) and node.name == "main" for node in tree.body):
            summary = ast.get_docstring(tree).splitlines()[0]
            found[path.stem.replace("_", "-")] = Benchmark(path.parent.name, path.stem, summary)
    return found


def print_list(benchmarks: dict[str, Benchmark]) -> None:
    print(f"Usage: {_COMMAND} NAME [--help | OPTIONS]")
    width, subject = max(map(len, benchmarks)), None
    for name, benchmark in benchmarks.items():
        if benchmark.subject != subject:
            subject = benchmark.subject
            print(f"\n{subject}")
        print(f"  {name:{width}}  {benchmark.summary}")


def run(name: str, benchmark: Benchmark, arguments: list[str]) -> None:
    module = importlib.import_module(f"benchmarks.{benchmark.subject}.{benchmark.module}")
    parser = argparse.ArgumentParser(
        f"{_COMMAND} {name}",
        description=module.__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    if hasattr(module, "add_arguments"):
        module.add_arguments(parser)
    module.main(parser.parse_args(arguments))


if __name__ == "__main__":
    benchmarks = find_benchmarks()
    match sys.argv[1:]:
        case [] | ["-h" | "--help"]:
            print_list(benchmarks)
        case [name, *arguments] if name in benchmarks:
            run(name, benchmarks[name], arguments)
        case [name, *_]:
            sys.exit(f"There is no benchmark {name!r}. `{_COMMAND}` lists them.")
