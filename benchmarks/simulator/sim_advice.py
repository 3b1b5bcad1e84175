"""Simulated: an unseen week of chat and jobs on the fleet that `crossdock advise` gives.

The advice comes from one generated week. Another week, with other arrivals, daily volumes and job
sizes, is then replayed through the production scheduler: on that fleet, and on reserved fleets to
find the cheapest that meets every goal and deadline in that very week.

Chat follows an office day, at 40% on weekends, and each day's volume varies by up to 10%. One job
is submitted at 18:00 and due at 08:00, and its size varies by up to 30%. The engines are scaled
down to 8 slots and 400 ms a step, so a call takes two minutes, and the TTFT goal is 10 s. A start
takes ten minutes and is paid for. A reclaim gives 15 s of notice. Prices are the v6e's ratios to on
demand: 0.7 for one year, 0.45 for three and 0.3 for spot. The router starts the week with no
history, so it has no forecast of chat on the first day.
"""

import argparse
import json
import random

from benchmarks.report import print_table
from crossdock_policies.policy.load import load_policy
from crossdock_policies.sim.advice.choice import RESERVED_ONLY, advise
from crossdock_policies.sim.advice.demand import Chip, History, JobWork, Work
from crossdock_policies.sim.autoscaler import SpotMarket
from crossdock_policies.sim.baselines import Strategy
from crossdock_policies.sim.comparison import replay_on
from crossdock_policies.sim.day.load import OFFICE_DAY, DayLoad, build_day
from crossdock_policies.sim.sizing import smallest_fleet
from crossdock_policies.sim.traces import TraceCall
from crossdock_policies.sim.workload import TraceJob, Workload

HOUR, DAY, TICK = 3600, 86_400, 15
RENTED = {"on-demand": 1.0, "spot": 0.3}
COMMITTED = {"1y": 0.7, "3y": 0.45}
CALLS_PER_SECOND = 0.1
POOL = {
    "accelerator": "tpu",
    "engine": "vllm",
    "max_concurrency": 8,
    "start_time": "10m",
    "profile": {"prefill_tokens_per_second": 5000, "step_ms": 400},
}


def week(seed: int, job_lines: int) -> Workload:
    """The week begins on Monday at 08:00."""
    chance = random.Random(seed)
    days = [volume * chance.uniform(0.9, 1.1) for volume in (1, 1, 1, 1, 1, 0.4, 0.4)]
    shape = [volume * hour for volume in days for hour in OFFICE_DAY]
    load = DayLoad(CALLS_PER_SECOND * sum(days) / 7, shape=shape, seed=seed)
    jobs = []
    for day in range(7 if job_lines else 0):
        count = round(job_lines * chance.uniform(0.7, 1.3))
        lines = [TraceCall(0, 1000, chance.randint(400, 1200)) for _ in range(count)]
        jobs.append(TraceJob(day * DAY + 10 * HOUR, (day + 1) * DAY, lines))
    return Workload(build_day(load, 7 * DAY).calls, jobs, 7 * DAY)


def history_of(workload: Workload) -> History:
    def total(calls):
        return Work(
            len(calls), sum(c.prompt_tokens for c in calls), sum(c.output_tokens for c in calls)
        )

    hours = [[] for _ in range(7 * 24)]
    for call in workload.calls:
        hours[int(call.at // HOUR)].append(call)
    jobs = [JobWork(j.submitted / HOUR, j.deadline / HOUR, total(j.lines)) for j in workload.jobs]
    return History([total(calls) for calls in hours], jobs)


def policy_of(counts: dict[str, int]):
    """One pool for each term, which is also the pool's name."""
    pools = {}
    for term, count in counts.items():
        pools[term] = POOL | {
            "endpoints": f"k8s+http://pool-{term}",
            "usd_per_endpoint_hour": (RENTED | COMMITTED)[term],
        }
        if term in RENTED:
            pools[term] |= {
                "billing": term.replace("-", "_"),
                "scale": {"deployment": term, "max": count},
            }
    chat = {
        "pools": [term for term in pools if term != "spot"],
        "ttft_p95": "10s",
        "max_wait": "10m",
    }
    lanes = {"interactive": chat, "batch": {"pools": list(pools)}}
    return load_policy(json.dumps({"version": 1, "pools": pools, "lanes": lanes}), "advice")


def replay(workload: Workload, counts: dict[str, int], seed: int, stop_on_failure: bool = False):
    policy = policy_of(counts)
    run = replay_on(Strategy("crossdock", policy), counts, workload, SpotMarket(seed=seed), TICK)
    record = run.run(stop_on_failure=stop_on_failure)
    return (stop_on_failure and record.failed_lane) or (counts, record.summary(policy))


def rows(term: str, job_lines: int, seed: int):
    template = policy_of({term: 1})
    prices = RENTED | {term: COMMITTED[term]}
    chip = Chip(template.pools[term], frozenset({"interactive", "batch"}), prices)
    plans = advise(template, {"v6e": chip}, history_of(week(2 * seed, job_lines)))
    plan, unseen = next(iter(plans.values())), week(2 * seed + 1, job_lines)
    ours = replay(unseen, {each.term: each.endpoints for each in plan.purchases}, seed)
    guess = plans[RESERVED_ONLY].purchases[0].endpoints - 1
    reserved = smallest_fleet(
        lambda _, counts: replay(unseen, counts, seed, True),
        [[None]],
        {},
        term,
        range(1, 100),
        guess,
    )
    least = reserved[0][term] * COMMITTED[term]
    for (counts, result), predicted in ((ours, f"{plan.usd_per_hour:.2f}"), (reserved, "-")):
        usd = result.usd / result.seconds * HOUR
        yield [
            ", ".join(f"{count} {name}" for name, count in counts.items()),
            *(predicted, f"{usd:.2f}", f"{1 - usd / least:z.0%}"),
            f"{result.within_goal:.1%} of {result.calls:,}",
            f"{result.refused:,}",
            f"{result.deadlines_met} of {result.jobs}",
        ]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--term", choices=list(COMMITTED), default="1y", help="the commitment")
    parser.add_argument("--job-lines", type=int, default=4000, help="the mean lines of a job")
    parser.add_argument("--seed", type=int, default=1, help="draws both weeks and the spot zone")


def main(options: argparse.Namespace) -> None:
    heads = ["fleet", "advised $/h", "replayed $/h", "saved", "within TTFT", "refused", "deadlines"]
    print_table(heads, list(rows(options.term, options.job_lines, options.seed)))
