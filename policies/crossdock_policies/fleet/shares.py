"""Divides an endpoint's slots among replicas."""

from collections.abc import Mapping
from hashlib import blake2s

HANDOVER = -1
"""Marks a share that is zero only until another replica has released its slots."""


def split_slots(capacity: int, demands: Mapping[str, tuple[int, int]], salt: str) -> dict[str, int]:
    """Each replica's slots, from its (interactive, batch) demand. They add up to `capacity`.

    Every replica computes the same answer. `salt`, such as the endpoint's URL, spreads the odd
    slots over different replicas on different endpoints.
    """
    order = sorted(demands, key=lambda name: blake2s(f"{salt} {name}".encode()).digest())
    shares = dict.fromkeys(order, 0)
    interactive = {name: demands[name][0] for name in order}
    # Chat that grows before the next rebalance should find a slot without asking.
    headroom = {name: calls + calls // 2 + 1 if calls else 0 for name, calls in interactive.items()}
    everything = {name: sum(demands[name]) for name in order}
    for wanted in (interactive, headroom, everything, dict.fromkeys(order, capacity)):
        capacity = _fill(shares, wanted, capacity)
    return shares


def handed_over(split: Mapping[str, int], held: Mapping[str, int], calls: int) -> dict[str, int]:
    """Returns the slots that each replica may use now.

    A replica grows only into slots that no other replica still holds. `calls` is the interactive
    demand of all replicas.
    """
    shares = {name: min(due, held[name]) for name, due in split.items()}
    capacity = sum(split.values())
    _fill(shares, split, capacity - sum(held.values()))
    # With calls in every slot, one more could preempt nothing. It gets a share once it asks.
    full = calls >= capacity >= len(split)
    return {
        name: share or (HANDOVER if split[name] or full else 0) for name, share in shares.items()
    }


def _fill(shares: dict[str, int], wanted: Mapping[str, int], left: int) -> int:
    """Raise the shares evenly toward `wanted`, and return the slots that remain."""
    while left > 0 and (short := [name for name in shares if shares[name] < wanted[name]]):
        each = max(1, left // len(short))
        for name in short:
            given = min(each, wanted[name] - shares[name], left)
            shares[name] += given
            left -= given
    return left
