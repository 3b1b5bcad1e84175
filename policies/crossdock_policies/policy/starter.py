"""A first policy, with comments, for the endpoints that someone names."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass

from crossdock_policies.suggest import list_names

_LATER_SECTIONS = """\

# Rules choose a lane; the first match wins. Without one, a call is interactive unless it
# hints otherwise.
# classify:
#   - name: nightly-evals
#     when: '"job" in labels && labels.job == "eval"'
#     lane: batch
#     eval: true # evals stay on one pool

# Once there are tenants, every call needs a key.
# tenants:
#   search: {key_env: SEARCH_KEY, weight: 2}
#   infra: {key_env: INFRA_KEY, admin: true}
"""


@dataclass(frozen=True, slots=True)
class StarterPool:
    """A pool that `crossdock policy init` writes into a new policy."""

    name: str
    accelerator: str
    engine: str
    endpoints: Sequence[str]
    models: Sequence[str] | None = None
    """What the endpoints list now. They go in a comment, so that discovery stays on."""


def starter_policy(pools: Sequence[StarterPool]) -> str:
    """TPU pools serve the batch lane and the others chat. With one kind, the first serves chat."""
    batch = [pool.name for pool in pools if pool.accelerator == "tpu"]
    chat = [pool.name for pool in pools if pool.accelerator != "tpu"]
    if not (batch and chat):
        chat, batch = [pools[0].name], [pool.name for pool in pools[1:]]
    lines = ["# Check an edit with `crossdock policy check FILE`.", "version: 1", "", "pools:"]
    for pool in pools:
        lines += _pool_lines(pool)
    lines += ["", "lanes:", "  interactive:", f"    pools: {_list(chat)}"]
    if batch:
        lines.append(f"    spill: {_list(batch)} # used when the pools above would miss the goal")
    lines.append("    ttft_p95: 1s # the goal for the time to the first token")
    lines += ["  batch:", f"    pools: {_list(batch or chat)}"]
    if batch:
        lines.append(f"    backfill: {_list(chat)} # idle slots, given back when chat needs them")
    lines.append("    deadline: 24h # for jobs that state none")
    return "\n".join(lines) + "\n" + _LATER_SECTIONS


def _pool_lines(pool: StarterPool) -> list[str]:
    lines = [
        f"  {_scalar(pool.name)}:",
        f"    accelerator: {_scalar(pool.accelerator)}",
        f"    engine: {_scalar(pool.engine)}",
        f"    endpoints: {_list(pool.endpoints)}",
        "    max_concurrency: 64 # per endpoint; match it to the engine's batch size",
        "    # usd_per_endpoint_hour: 2.70 # without a price, costs show as unknown",
    ]
    if pool.models:
        served = re.sub(r"[^ -~]", "?", list_names(pool.models))
        lines.insert(1, f"    # Serves {served}")
    return lines


def _list(values: Sequence[str]) -> str:
    return f"[{', '.join(map(_scalar, values))}]"


def _scalar(text: str) -> str:
    plain = re.fullmatch(r"[A-Za-z][\w.+/:@-]*\w", text) and text.lower() != "null"
    return text if plain else json.dumps(text)
