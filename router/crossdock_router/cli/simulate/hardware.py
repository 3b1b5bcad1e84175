"""Turns --model, --precision and --chips into what each pool's endpoints are."""

from collections.abc import Collection, Mapping
from pathlib import Path
from statistics import mean
from typing import Any

import click

from crossdock_policies.encoding import decode_text
from crossdock_policies.policy.schema import Policy
from crossdock_policies.sim.hardware.chips import CHIPS, chip_named
from crossdock_policies.sim.hardware.models import (
    WEIGHT_BYTES,
    Model,
    ModelError,
    model_from_config,
    model_named,
    refuse_unmodelled,
)
from crossdock_policies.sim.profiles import Serving, profile_of
from crossdock_policies.sim.workload import Workload
from crossdock_policies.suggest import list_names, suggest

_MAX_CHIPS = 4096


def with_model(
    policy: Policy, workload: Workload, options: dict[str, Any]
) -> tuple[Policy, dict[str, str]]:
    """The policy with a profile of the model in each pool that has none, and words for each."""
    pools = {n: policy.pools[n] for n in policy.lanes.used_pools() if not policy.pools[n].profile}
    if not options["model"]:
        if options["chips"] or options["precision"]:
            raise click.UsageError("--chips and --precision need --model")
        for name, pool in pools.items():
            if pool.chip and not chip_named(pool.chip):
                cause = f"pool {name!r} has the unknown chip {pool.chip!r}"
                click.echo(f"Warning: {cause}; {profile_of(pool)[1]}.", err=True)
        return policy, {}
    found = servings({name: pool.chip for name, pool in pools.items()}, options, roomy=False)
    calls = [*workload.calls, *(line for job in workload.jobs for line in job.lines)]
    prompt = round(mean([call.prompt_tokens for call in calls] or [0]))
    profiles = {name: {"profile": each.profile(prompt)} for name, each in found.items()}
    return policy.with_pools(profiles), {n: f"{each}; {each.basis}" for n, each in found.items()}


def servings(
    chips: Mapping[str, str | None], options: dict[str, Any], *, roomy: bool
) -> dict[str, Serving]:
    """A pool that --chips leaves out gets one chip, or with `roomy` as many as suit the model."""
    precisions = _by_pool(options["precision"], chips, "--precision")
    counts = _by_pool(options["chips"], chips, "--chips")
    found = {}
    model = _read_model(options["model"])
    for pool, written in chips.items():
        chip, precision = _chip(pool, written), precisions.get(pool, model.precision)
        if precision not in WEIGHT_BYTES:
            refuse_unmodelled(precision, f"--precision {precision}")
            raise click.BadParameter(suggest(precision, WEIGHT_BYTES), param_hint="--precision")
        if roomy and pool not in counts:
            found[pool] = Serving.roomy(model, chip, precision)
        else:
            found[pool] = Serving(model, chip, _count(counts.get(pool, "1")), precision)
        found[pool].check(pool)
    return found


def _read_model(text: str) -> Model:
    path = Path(text)
    try:
        if not path.exists() and path.suffix.lower() != ".json":
            return model_named(text)
        path = path / "config.json" if path.is_dir() else path
        return model_from_config(decode_text(path.read_bytes()), text)
    except (OSError, UnicodeError) as error:
        raise ModelError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None


def _chip(pool: str, written: str | None) -> str:
    if chip := chip_named(written or ""):
        return chip
    cause = f"the unknown chip {written!r}" if written else "no chip"
    raise ModelError(
        f"pool {pool!r} has {cause}; give one of {list_names(CHIPS)}, "
        "or give the pool a profile from --fit in a policy"
    )


def _count(text: str) -> int:
    if not text.isdecimal() or len(text) > 4 or not 0 < int(text) <= _MAX_CHIPS:
        raise click.BadParameter(f"expected 1 to {_MAX_CHIPS:,}", param_hint="--chips")
    return int(text)


def _by_pool(given: tuple[str, ...], pools: Collection[str], flag: str) -> dict[str, str]:
    """A value that names no pool is for all the others."""
    parts = (part.rpartition("=") for text in given for part in text.split(","))
    values = {pool.strip(): value.strip().lower() for pool, _, value in parts}
    every = dict.fromkeys(pools, values.pop("")) if "" in values else {}
    for pool in values.keys() - set(pools):
        cause = f"{pool!r} is no pool that needs a profile; {suggest(pool, pools)}"
        raise click.BadParameter(cause, param_hint=flag)
    return every | values
