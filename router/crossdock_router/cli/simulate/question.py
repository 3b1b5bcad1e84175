"""What a verdict is asked about: a model on two kinds of chip, their prices, and a day's load."""

import json
from dataclasses import dataclass
from typing import IO, Any

import click
import yaml
from pydantic import ValidationError

from crossdock_policies.encoding import decode_text
from crossdock_policies.policy.durations import format_duration
from crossdock_policies.policy.load import load_policy
from crossdock_policies.policy.schema import Policy, Profile
from crossdock_policies.sim.day.load import DayLoad
from crossdock_policies.sim.hardware.chips import CHIPS
from crossdock_policies.sim.profiles import Serving
from crossdock_router.cli.simulate.hardware import servings
from crossdock_router.cli.simulate.options import flag_of

_NEEDED = ("model", "calls_per_second", "gpu_price", "tpu_price")


@dataclass(frozen=True, slots=True)
class Question:
    """The hardware, prices, load and goals that a verdict is about."""

    servings: dict[str, Serving]
    bases: dict[str, str]
    """What each pool's profile rests on."""
    chip_prices: dict[str, float]
    load: DayLoad
    policy: Policy

    def endpoint_price(self, pool: str) -> float:
        return self.chip_prices[pool] * self.servings[pool].chips


def read_question(options: dict[str, Any]) -> Question:
    if missing := [flag_of(name) for name in _NEEDED if not options[name]]:
        raise click.UsageError(f"a verdict also needs {', '.join(missing)}")
    for goal in ("ttft", "tpot"):
        if options[goal] < 0.001:
            raise click.BadParameter("must be 1ms or more", param_hint=f"--{goal}")
    found = servings({pool: options[pool] for pool in ("gpu", "tpu")}, options, roomy=True)
    prices = {pool: options[f"{pool}_price"] for pool in found}
    load = DayLoad(
        options["calls_per_second"],
        prompt_tokens=options["tokens"][0],
        output_tokens=options["tokens"][1],
        job_lines=options["job_lines"],
        line_prompt_tokens=options["line_tokens"][0],
        line_output_tokens=options["line_tokens"][1],
        due_seconds=options["deadline"],
        agent_runs=options["agent_runs"],
    )
    fitted = {pool: _read_profile(file) for pool, file in options["profile"]}
    pools = {}
    for pool, serving in found.items():
        if CHIPS[serving.chip].accelerator != pool:
            cause = f"the {serving.chip} is not a {pool.upper()}"
            raise click.BadParameter(cause, param_hint=f"--{pool}")
        profile = serving.profile(load.prompt_tokens).model_dump() | fitted.get(pool, {})
        pools[pool] = {
            "accelerator": pool,
            "chip": serving.chip,
            "engine": "vllm",
            "priority": "low_first",
            "endpoints": [],
            "usd_per_endpoint_hour": round(prices[pool] * serving.chips, 6),
            "billing": "on_demand" if pool in options["on_demand"] else "reserved",
            "profile": profile,
        }
    goals = {f"{goal}_p95": format_duration(options[goal]) for goal in ("ttft", "tpot")}
    lanes = {"interactive": {"pools": ["gpu"], **goals}, "batch": {"pools": ["tpu"]}}
    policy = load_policy(json.dumps({"version": 1, "pools": pools, "lanes": lanes}), "the options")
    bases = {pool: "your own profile" if pool in fitted else found[pool].basis for pool in found}
    return Question(found, bases, prices, load, policy)


def _read_profile(file: IO[bytes]) -> dict[str, Any]:
    """A profile from --fit. The built-in KV cache size stays, as --fit cannot measure it."""
    try:
        data = yaml.safe_load(decode_text(file.read()))
        profile = Profile.model_validate(data.get("profile", data) if type(data) is dict else data)
    except ValidationError as error:
        first = error.errors()[0]
        cause = ": ".join([*map(str, first["loc"]), first["msg"]])
        raise click.ClickException(f"{file.name} is not a profile: {cause}") from None
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        raise click.ClickException(f"{file.name} is not a profile: {error}") from None
    return profile.model_dump(exclude={"cache_tokens"} - profile.model_fields_set)
