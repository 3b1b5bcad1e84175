"""Writes a verdict's fleet as a policy, with the lanes and slots that were replayed."""

from pathlib import Path
from typing import Any

import click
import yaml

from crossdock_policies.policy.durations import format_duration
from crossdock_policies.policy.schema import Lane
from crossdock_policies.sim.day.fleet import DayFleet
from crossdock_router.cli.output import write_new_file
from crossdock_router.cli.simulate.question import Question

_BORROWING: dict[Lane, str] = {"interactive": "spill", "batch": "backfill"}
_HEADING = """\
# Sized by `crossdock simulate`. Put in your endpoints' addresses, and start
# vLLM with --scheduling-policy priority.
"""


def check_can_write(path: Path) -> None:
    """Raises if the policy could not be saved, so that no replay runs in vain."""
    if not path.parent.is_dir():
        raise click.BadParameter(f"there is no folder {path.parent}", param_hint="--write-policy")
    if path.exists():
        raise click.BadParameter(f"{path} exists already", param_hint="--write-policy")


def write(question: Question, fleet: DayFleet, path: Path) -> None:
    policy, pools, notes = fleet.strategy.policy, {}, ""
    for name, count in fleet.endpoints.items():
        if count:
            pool = policy.pools[name].model_dump(exclude_unset=True, exclude_none=True)
            pool["endpoints"] = [f"http://{name}-{number}:8000" for number in range(count)]
            pool["profile"] = {key: _short(value) for key, value in pool["profile"].items()}
            pools[name] = pool
            notes += f"# A {name} endpoint: {' '.join(str(question.servings[name]).split())}.\n"
    lanes: dict[str, Any] = {}
    for lane, borrowing in _BORROWING.items():
        own, others = ([n for n in names if n in pools] for names in policy.lanes.pools_of(lane))
        lanes[lane] = {"pools": own or others} | ({borrowing: others} if own and others else {})
    for goal in ("ttft_p95", "tpot_p95"):
        lanes["interactive"][goal] = format_duration(getattr(policy.lanes.interactive, goal))
    if question.load.due_seconds:
        lanes["batch"]["deadline"] = format_duration(question.load.due_seconds)
    text = yaml.safe_dump({"version": 1, "pools": pools, "lanes": lanes}, sort_keys=False)
    write_new_file(path, _HEADING + notes + text)


def _short(value: float) -> float:
    return value if isinstance(value, int) else float(f"{value:.5g}")
