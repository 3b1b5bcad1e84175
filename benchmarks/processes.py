"""Meters and quiets the processes that a benchmark runs."""

import logging

import psutil
import structlog


def cpu_seconds(pid: int, children: bool = False) -> float:
    """The user and system time of a process, and optionally of its living descendants."""
    process = psutil.Process(pid)
    tree = [process, *process.children(recursive=True)] if children else [process]
    return sum(sum(each.cpu_times()[:2]) for each in tree)


def log_only_errors() -> None:
    """Keeps the log of a router that runs in this process out of the results."""
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger(logging.ERROR))
