"""Tenants' and rules' pools bind every path, and goals and canaries follow the policy."""

import random
from collections import Counter

import pytest

from crossdock_policies.claim import Progress
from crossdock_policies.classify import Classifier
from crossdock_policies.facts import Facts
from crossdock_policies.policy.oversights import oversights
from crossdock_policies.preview.changes import describe_changes

POOLS = ["gpu", "tpu", "spare", "next"]
RESUMES = frozenset({"chat", "resume"})

RESUMES = frozenset({"resume"})


def random_fleet(draw, drive, tenants):
    bounds = {name: {"pools": draw.sample(POOLS, draw.randint(1, 3))} for name in "ab"}
    bounds["b"]["models"] = ["m"]
    fleet = drive(
        pools={name: {"context": draw.choice([1000, 8000])} for name in POOLS},
        interactive={"spill": ["tpu", "spare"], "canary": {"pool": "next", "share": "40%"}},
        batch={"backfill": ["gpu", "spare"], "canary": {"pool": "next", "share": "40%"}},
        tenants=tenants(**bounds, free={}),
    )
    for name in POOLS:
        fleet.endpoint(name, models=("m", "other"), features=RESUMES)
    return fleet, bounds


def random_step(draw, fleet):
    running = list(fleet.running)
    step = draw.choice(["arrive"] * 5 + ["finish", "finish", "fail", "write", "health", "wait"])
    if step == "arrive":
        lane = draw.choice(["interactive", "batch"])
        fleet.call(
            lane,
            draw.choice(["m", "other"]),
            tenant=(tenant := draw.choice(["a", "b", "free"])),
            allowed=draw.choice([None, frozenset(draw.sample(POOLS, 2))]),
            pool=draw.choice([None] * 12 + POOLS),
            eval=draw.random() < 0.2,
            job=draw.choice([None, tenant]) if lane == "batch" else None,
            run=draw.choice([None, "run"]),
            resumes_with=frozenset({"resume"} if lane == "batch" else ()),
            prompt_tokens=draw.choice([10, 3000]),
        )
    elif step == "health":
        standing = {"healthy": draw.random() < 0.7, "draining": draw.random() < 0.2}
        fleet.endpoint(draw.choice(POOLS), models=("m", "other"), features=RESUMES, **standing)
    elif step == "wait" or not running:
        fleet.wait(1.5)
    elif step == "finish":
        fleet.finish(draw.choice(running))
    elif step == "write":
        fleet.send("first_token", work := draw.choice(running))
        fleet.send("progressed", work, Progress(5, fleet.url_of(work)))
    else:
        work = draw.choice(running)
        fleet.send("failed", work, avoid=fleet.running.pop(work).endpoint.url)
        fleet.send("arrived", work)


def test_no_path_lets_work_out_of_its_bounds(drive, tenants):
    paths = set()
    for seed in range(40):
        draw = random.Random(seed)
        fleet, bounds = random_fleet(draw, drive, tenants)
        for _ in range(150):
            random_step(draw, fleet)
            for work, start in fleet.running.items():
                tenant = bounds.get(work.tenant, {})
                assert start.endpoint.pool in (work.allowed or POOLS), seed
                assert start.endpoint.pool in tenant.get("pools", POOLS), seed
                assert work.model in tenant.get("models", [work.model]), seed
                if work.allowed and tenant:
                    taken = {"eval": work.eval, "pin": work.pool, "resume": work.kept_tokens}
                    paths |= {start.via, "line" if work.job else "call", *filter(taken.get, taken)}
    assert paths == {"own", "spill", "backfill", "canary", "call", "line", "eval", "pin", "resume"}


def test_an_eval_that_may_not_use_its_lanes_own_pools_stays_on_another(drive, tenants):
    fleet = drive(batch={"backfill": ["gpu"]}, tenants=tenants(eu={"pools": ["gpu"]}))
    assert fleet.ask("check_job", fleet.demand(tenant="eu", eval=True)).pool == "gpu"


def test_an_eval_job_takes_a_pool_that_its_lines_fit(drive):
    fleet = drive(pools={"tpu": {"context": 15}}, batch={"pools": ["tpu", "gpu"]})
    assert fleet.ask("check_job", fleet.demand(eval=True)).pool == "gpu"


def test_a_call_tries_a_small_context_while_the_large_one_is_down(drive):
    fleet = drive(
        pools={"gpu": {"context": 1000}, "tpu": {"context": 9000}}, interactive={"spill": ["tpu"]}
    )
    assert fleet.pool_of(fleet.call(prompt_tokens=2000)) == "tpu"
    fleet.endpoint("tpu", healthy=False)
    assert fleet.pool_of(fleet.call(prompt_tokens=2000)) == "gpu"


def test_a_long_line_asks_for_the_pool_that_fits_it(drive):
    large = {"context": 9000, "endpoints": []}
    fleet = drive(
        pools={"tpu": {"context": 1000}, "large": large}, batch={"pools": ["tpu", "large"]}
    )
    (long,), (short,) = fleet.lines(1, prompt_tokens=2000), fleet.lines(1, prompt_tokens=10)
    assert (fleet.pool_of(long), fleet.pool_of(short)) == (None, "tpu")
    assert fleet.ask("needed_endpoints")["large"] == 1


def test_a_run_stays_on_one_side_of_a_canary(drive):
    fleet = drive(interactive={"canary": {"pool": "tpu", "share": "30%"}})
    sides = Counter()
    for name in range(200):
        pools = set()
        for _ in range(3):
            pools.add(fleet.pool_of(work := fleet.call(run=str(name))))
            fleet.finish(work)
        sides[tuple(pools)] += 1
    assert sides.keys() == {("gpu",), ("tpu",)}
    assert 45 <= sides["tpu",] <= 75


def test_a_canary_call_takes_a_slot_from_the_batch_lanes_lines(drive):
    fleet = drive(interactive={"canary": {"pool": "tpu", "share": "100%"}})
    fleet.lines(5)
    assert fleet.running[fleet.call()].via == "canary"


def test_a_rules_goal_decides_when_its_calls_spill(drive):
    fleet = drive(interactive={"spill": ["tpu"], "ttft_p95": "2s"})
    fleet.measure(first_token=0.5)
    assert fleet.pool_of(fleet.call(stream=True)) == "gpu"
    assert fleet.pool_of(fleet.call(stream=True, ttft_p95=0.15)) == "tpu"


@pytest.mark.parametrize(
    ("goals", "held"), [({}, False), ({"ttft_p95": 0.15}, True), ({"tpot_p95": 0.01}, True)]
)
def test_a_few_calls_with_a_goal_hold_backfill_back(drive, goals, held):
    lane = {"ttft_p95": "2s", "tpot_p95": "1s"}
    fleet = drive(
        pools={"gpu": {"max_concurrency": 32}}, interactive=lane, batch={"backfill": ["gpu"]}
    )
    fleet.lines(20)
    for _ in range(3):
        fleet.measure(first_token=0.3, seconds=0.5, times=1, **goals)
        fleet.measure(first_token=0.01, seconds=0.02, times=300)
    started = [fleet.pool_of(line) for line in fleet.lines(4)]
    assert started == [None if held else "gpu"] * 4


LANE_RULE = {"name": "chat", "when": "stream", "lane": "interactive"}
EU = {"name": "eu", "when": 'tenant == "eu"'}


@pytest.mark.parametrize("lane", [{}, {"lane": "batch", "ttft_p95": "1s"}])
@pytest.mark.parametrize("effect", [{"needs": ["eu"]}, {"pools": ["tpu"]}])
def test_a_rule_restricts_pools_even_after_another_has_named_the_lane(make_policy, effect, lane):
    rules = [LANE_RULE, EU | effect | lane]
    classifier = Classifier(make_policy(pools={"tpu": {"features": ["eu"]}}, classify=rules))
    decision = classifier.classify(Facts(model="m", tenant="eu", stream=True))
    assert (decision.lane, decision.rule, decision.ttft_p95) == ("interactive", "chat", None)
    assert (decision.needs, decision.pools) in (({"eu"}, None), (set(), {"tpu"}))


def test_check_warns_of_a_last_rule_whose_pools_restrict_all_work(make_policy):
    rest = {"name": "rest", "when": "true", "lane": "batch", "pools": ["tpu"]}
    (warning,) = oversights(make_policy(classify=[LANE_RULE, rest]))
    assert "also restrict the requests that 'chat' matches" in warning.message


@pytest.mark.parametrize(("header", "warned"), [("x-session-region", True), ("x-region", False)])
def test_check_warns_of_pools_that_depend_on_a_secret_header(make_policy, header, warned):
    rule = {"name": "eu", "when": f'headers["{header}"] == "eu"', "pools": ["tpu"]}
    messages = [finding.message for finding in oversights(make_policy(classify=[rule]))]
    assert any(f"a submit that sends {header} is refused" in text for text in messages) == warned


def test_diff_shows_what_a_lanes_edit_means_for_a_bound_tenant(make_policy, tenants):
    bound = tenants(eu={"pools": ["tpu"]})
    after = make_policy(tenants=bound, interactive={"spill": ["tpu"]})
    said = "In the interactive lane, the work of tenant eu gains tpu: it may run on tpu."
    assert said in describe_changes(make_policy(tenants=bound), after)
