"""What a caller says about routing, in `x-crossdock-*` headers or in gRPC's fields."""

import random
import re
from collections.abc import Mapping

import msgspec

from crossdock._moments import is_moment, read_moment
from crossdock_policies.policy.durations import parse_duration
from crossdock_policies.policy.schema import Lane
from crossdock_router import limits
from crossdock_router.calls.bodies import check_labels
from crossdock_router.errors import invalid
from crossdock_router.store import clock

# Our own header comes first. Coding agents already name their sessions in the others.
_RUN_HEADERS = (
    "x-crossdock-run",
    "x-claude-code-session-id",
    "x-session-affinity",
    "session-id",
    "session_id",
)
# A subagent of Claude Code or Codex has a context of its own, and so is a run of its own.
_SUBAGENT_HEADERS = ("x-claude-code-agent-id", "thread-id")
_HEADERS = frozenset(
    f"x-crossdock-{name}"
    for name in ("lane", "pool", "labels", "eval", "deadline", "resume", "revision")
).union(_RUN_HEADERS)
_LANES: dict[str, Lane] = {"interactive": "interactive", "batch": "batch"}
_TRUTHS = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}
_REQUEST_ID = re.compile(r"[!-~]{1,128}")


class Hints(msgspec.Struct, gc=False):
    """A caller's wishes about routing. The policy decides how far they apply."""

    lane: Lane | None = None
    pool: str | None = None
    labels: dict[str, str] = {}
    eval: bool = False
    deadline: float | None = None
    resume: bool = True
    run: str | None = None
    revision: str | None = None
    skips_thinking: bool = False
    """The model is to answer without thinking, which each kind of engine is told in its own way."""


def read_hints(headers: Mapping[str, str]) -> Hints:
    hints = Hints()
    if _HEADERS.isdisjoint(headers):
        return hints
    if lane := headers.get("x-crossdock-lane", "").lower():
        if lane not in _LANES:
            raise invalid(f"x-crossdock-lane is 'interactive' or 'batch', not {lane[:40]!r}.")
        hints.lane = _LANES[lane]
    hints.eval = _truth(headers, "x-crossdock-eval", False)
    hints.resume = _truth(headers, "x-crossdock-resume", True)
    if deadline := headers.get("x-crossdock-deadline"):
        hints.deadline = read_deadline(deadline, "x-crossdock-deadline")
    if labels := headers.get("x-crossdock-labels"):
        hints.labels = read_labels(labels, "x-crossdock-labels")
    hints.pool = headers.get("x-crossdock-pool", "")[: limits.NAME_CHARS] or None
    hints.revision = check_revision_name(headers.get("x-crossdock-revision", ""))
    if run := next(filter(None, map(headers.get, _RUN_HEADERS)), ""):
        agent = next(filter(None, map(headers.get, _SUBAGENT_HEADERS)), run)
        suffix = "" if agent == run else f"/{agent[: limits.RUN_CHARS // 2]}"
        hints.run = run[: limits.RUN_CHARS - len(suffix)] + suffix
    return hints


def check_revision_name(text: str) -> str | None:
    if len(text) > limits.NAME_CHARS:
        raise invalid(f"A revision has at most {limits.NAME_CHARS} characters.", "revision")
    return text or None


def _truth(headers: Mapping[str, str], name: str, default: bool) -> bool:
    text = headers.get(name, "").lower()
    if text and text not in _TRUTHS:
        raise invalid(f"{name} is 'true' or 'false', not {text[:40]!r}.")
    return _TRUTHS.get(text, default)


def read_labels(text: str, source: str) -> dict[str, str]:
    labels = {}
    for pair in filter(str.strip, text.split(",")):
        key, equals, value = pair.partition("=")
        if not (equals and key.strip()):
            raise invalid(f"{source} takes key=value,key=value; {pair[:40]!r} is not key=value.")
        labels[key.strip()] = value.strip()
    return check_labels(labels, source)


def read_deadline(text: str, source: str) -> float:
    try:
        if not is_moment(text):
            return check_deadline(parse_duration(text), source)
        if (moment := read_moment(text, clock.now())).tzinfo is None:
            raise ValueError("the router does not know your zone; add it, as in 08:00+01:00")
        return seconds_until(moment.timestamp(), source)
    except ValueError as error:
        raise invalid(f"{source}: {error}", source) from None


def seconds_until(at: float, source: str) -> float:
    if at <= (now := clock.now()):
        raise invalid(f"{source} has already passed.", source)
    return check_deadline(at - now, source)


def check_deadline(seconds: float, source: str) -> float:
    if not 0 < seconds <= limits.DEADLINE_SECONDS:
        raise invalid(f"{source} must be more than zero and at most 365 days.", source)
    return seconds


def read_request_id(headers: Mapping[str, str]) -> str:
    """The caller's id if it is safe to repeat in headers and logs, and otherwise a new one."""
    given = headers.get("x-request-id")
    if given and _REQUEST_ID.fullmatch(given):
        return given
    return f"req_{random.getrandbits(96):024x}"
