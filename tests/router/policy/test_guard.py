import asyncio

import pytest
import yaml

from crossdock_policies.policy.load import load_policy
from crossdock_router.policy.editor import canaries_at_stake
from crossdock_router.policy.guard import canary_harm
from crossdock_router.telemetry.timeline import BOUNDS, Health
from support.engine import answers, is_test
from support.stack import chat, job_file, policy, pool
from support.waiting import until


def side(fast=0, slow=0, errors=0, seconds=2.0):
    """`fast` streams began after 100 ms, and `slow` ones after `seconds`."""
    counts = [0] * len(BOUNDS)
    for count, took in ((fast, 0.1), (slow, seconds)):
        counts[sum(bound < took for bound in BOUNDS)] += count
    return {"outcomes": [fast + slow + errors, errors], "first-token": counts}


@pytest.mark.parametrize(
    ("canary", "rest", "goal", "fault"),
    [
        (side(50), side(950), 0.5, None),
        (side(48, errors=2), side(950), None, None),
        (side(45, errors=5), side(855, errors=95), None, None),
        (side(45, errors=5), side(950), None, "failed 10% of its attempts, against 0%"),
        (side(slow=3), side(60), 0.5, None),
        (side(18, slow=2), side(400), 0.5, None),
        (side(slow=10), side(190), None, "far above"),
        (side(slow=10, seconds=0.17), side(190), None, None),
        (side(slow=10, seconds=0.17), side(190), 0.13, "its goal"),
        (side(slow=10), side(slow=190), 0.5, None),
        (side(slow=10), side(), 0.5, "its goal"),
    ],
)
def test_a_canary_is_judged_against_the_rest_and_not_on_noise(canary, rest, goal, fault):
    found = canary_harm(canary, rest, Health(), goal)
    assert fault in found if fault else found is None


def trying(own, new, share="5%", lane="interactive", **settings):
    rules = policy(own, **{lane: {"canary": {"pool": "new", "share": share}} if share else {}})
    rules["pools"]["new"] = pool(new, **settings)
    return rules


@pytest.mark.parametrize(
    ("change", "lanes"),
    [
        ({}, []),
        ({"share": "1%"}, []),
        ({"share": None}, []),
        ({"share": "50%"}, ["interactive"]),
        ({"max_concurrency": 7}, ["interactive"]),
        ({"lane": "batch"}, ["batch"]),
    ],
)
def test_only_an_edit_that_risks_more_on_a_canary_answers_for_it(change, lanes):
    before, after = (
        load_policy(yaml.safe_dump(trying(pool("http://a"), "http://b", **settings)), "p")
        for settings in ({}, change)
    )
    assert canaries_at_stake(before, after) == lanes


async def fails_all_but_tests(request, body):
    return None if is_test(request) else await answers(500, {"error": "broken"})(request, body)


@pytest.mark.parametrize("fault", ["failed", "first-token"])
async def test_a_bad_canary_is_rolled_back_though_no_caller_sees_an_error(stack, engine, fault):
    new = await stack.engine(prefill=1.0)
    if fault == "failed":
        new.prefill, new.script = 0, fails_all_but_tests
    front = await stack.router(trying(engine, new, share=None))
    await front.apply(trying(engine, new, share="2%"), guard={"seconds": 300})

    async def call():
        while front.router.live.current.version == 2:
            reply = await front.post(chat("a b", stream=True))
            assert reply.status == 200 and "[DONE]" in await reply.text()

    await asyncio.gather(*(call() for _ in range(12)))
    note = (await front.admin("ListPolicyVersions")).versions[0].note
    assert "interactive lane's canary" in note and fault in note


async def test_a_canary_that_fails_job_lines_is_rolled_back(stack, engine, tpu):
    tpu.script = fails_all_but_tests
    front = await stack.router(trying(engine, tpu, share=None))
    await front.apply(trying(engine, tpu, "20%", "batch"), guard={"seconds": 300})
    job, _ = await front.run_job(job_file(f"line {n}" for n in range(100)))
    await until(lambda: front.router.live.current.version == 3)
    assert job.completed == 100
    assert "batch lane's canary" in (await front.admin("ListPolicyVersions")).versions[0].note
