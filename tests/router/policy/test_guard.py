"""Callers cannot steer the guard, and a rollback gives no access back."""

import asyncio

import pytest
import yaml
from aiohttp import web

from crossdock import CrossdockError
from crossdock_policies.policy.load import load_policy
from crossdock_router.policy.rollback import without_restored_access
from support.engine import answers, prompt_of
from support.stack import chat, keyed, policy, pool
from support.waiting import until

GUARD = {"guard": {"seconds": 300}, "key": "admin"}


ADMIN = {"admin": keyed("admin") | {"admin": True}}


async def status(front, who, text="hi", **fields):
    return (await front.post(chat(text, **fields), authorization=f"Bearer {who}")).status


async def judged(front):
    """The live version once the guard has seen every call so far."""
    await front.admin("GetReport", key="admin")
    await front.router._guard.check()
    return front.router.live.current.version


async def test_no_caller_can_make_the_guard_roll_back(stack, engine):
    team = {"team": keyed("team") | {"models": ["parrot", "gone"]}}
    spent = {"spent": keyed("spent") | {"tokens_per_month": 1}}
    front = await stack.router(policy(engine, tenants=ADMIN | team | spent | {"old": keyed("old")}))
    assert [await status(front, "spent"), await status(front, "team")] == [200, 200]
    await front.apply(
        policy(engine, batch={"max_wait": "1m"}, tenants=ADMIN | team | spent), **GUARD
    )
    for _ in range(10):
        assert await status(front, "old") == 401
        assert (await front.request("GET", "/dashboard/state")).status == 401
        assert await status(front, "team", model="gone") == 404
        assert await status(front, "team", model="other") == 403
        assert await status(front, "team", "reject") == 400
        assert await status(front, "spent") == 429
    assert await judged(front) == 2


@pytest.mark.parametrize("canary", [False, True])
async def test_failures_that_the_previous_policy_would_give_do_not_count(
    stack, engine, tpu, canary
):
    async def crashes_on_poison(request, body):
        return web.json_response({}, status=500) if prompt_of(body) == "poison" else None

    engine.script = tpu.script = crashes_on_poison
    stack.use_limits(outlier_failures=10**6)
    lane = {"max_queue": 0}
    front = await stack.router(
        policy(pool(engine, max_concurrency=1), tpu, interactive=lane, tenants=ADMIN)
    )
    lane |= {"canary": {"pool": "tpu", "share": "50%"}} if canary else {"ttft_p95": "5s"}
    priced = pool(engine, max_concurrency=1, usd_per_endpoint_hour=2)
    await front.apply(policy(priced, tpu, interactive=lane, tenants=ADMIN), **GUARD)
    assert {await status(front, "admin", "poison") for _ in range(6)} == {502}
    held = [asyncio.create_task(status(front, "admin", "hold")) for _ in range(2 if canary else 1)]
    await until(lambda: engine.running)
    assert 429 in {await status(front, "admin") for _ in range(12)}
    assert await judged(front) == 2
    engine.release.set()
    tpu.release.set()
    await asyncio.gather(*held)


async def test_an_edit_that_takes_capacity_away_is_rolled_back(stack, engine):
    lane = {"interactive": {"max_queue": 0}, "tenants": ADMIN}
    front = await stack.router(policy(engine, **lane))
    await front.apply(policy(pool(engine, max_concurrency=1), **lane), **GUARD)
    held = asyncio.create_task(status(front, "admin", "hold"))
    await until(lambda: engine.running)
    assert {await status(front, "admin") for _ in range(4)} == {429}
    await until(lambda: front.router.live.current.version == 3)
    engine.release.set()
    await held


async def test_applying_the_live_policy_again_keeps_its_guard_and_its_way_back(stack, engine, tpu):
    front = await stack.router(policy(engine, tenants=ADMIN))
    rules = policy(tpu, tenants=ADMIN)
    first = await front.apply(rules, **GUARD)
    again = await front.apply(rules, key="admin", if_version=1)
    assert (again.version, again.guard_until, again.already_live) == (2, first.guard_until, True)
    text = "# Only a comment is new.\n" + yaml.safe_dump(rules)
    commented = await front.admin("ApplyPolicy", key="admin", text=text)
    assert (commented.version, commented.guard_until) == (3, first.guard_until)
    undone = await front.admin("RollbackPolicy", key="admin")
    assert undone.note == "back to version 1" and not undone.HasField("guard_until")


async def test_an_edit_of_the_watched_file_can_be_guarded(stack, engine, tpu):
    tpu.script = answers(500, {"error": "broken"})
    front = await stack.router(policy(engine, tenants=ADMIN, guard="5m"))
    front.policy_file.write_text(yaml.safe_dump(policy(tpu, tenants=ADMIN, guard="5m")))
    await until(lambda: front.router.live.current.version == 2)
    for _ in range(10):
        await status(front, "admin")
    await until(lambda: front.router.live.current.version == 3)
    await front.router._policy_file.poll()
    live = front.router.live.current.record
    assert (live.version, live.source, live.guard) == (3, "guard", None)


async def test_an_edit_that_takes_a_model_from_its_callers_is_rolled_back(stack, engine):
    front = await stack.router(policy(engine, aliases={"old": "parrot"}, tenants=ADMIN))
    assert await status(front, "admin", model="old") == 200
    await front.apply(policy(engine, tenants=ADMIN), **GUARD)
    for _ in range(10):
        await status(front, "admin", model="old")
    await until(lambda: front.router.live.current.version == 3)


async def test_the_guard_undoes_harm_but_not_a_revocation(stack, engine, tpu):
    tpu.script = answers(500, {"error": "broken"})
    front = await stack.router(policy(engine, tenants=ADMIN | {"old": keyed("old")}))
    await front.apply(policy(tpu, tenants=ADMIN), **GUARD)
    for _ in range(10):
        await status(front, "admin")
    await until(lambda: front.router.live.current.version == 3)
    assert [await status(front, "admin"), await status(front, "old")] == [200, 401]


async def test_only_a_forced_rollback_revives_a_key(stack, engine):
    front = await stack.router(policy(engine, tenants=ADMIN | {"old": keyed("old")}))
    await front.apply(policy(engine, tenants=ADMIN), key="admin")
    with pytest.raises(CrossdockError, match="only give back access"):
        await front.admin("RollbackPolicy", key="admin")
    await front.admin("RollbackPolicy", key="admin", force=True)
    assert await status(front, "old") == 200


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({"keys": [keyed("a"), keyed("b")]}, {"keys": [keyed("b")]}),
        (keyed("a"), keyed("b")),
        (keyed("a") | {"admin": True}, keyed("a")),
        (keyed("a"), keyed("a") | {"pools": ["tpu"], "models": ["m"], "lane": "batch"}),
        (
            keyed("a") | {"usd_per_month": 9},
            keyed("a") | {"usd_per_month": 5, "tokens_per_minute": 7},
        ),
    ],
)
def test_a_rollback_keeps_every_narrowing_and_undoes_every_widening(before, after):
    def text(team, **sections):
        rules = policy("http://gpu", "http://tpu", tenants=ADMIN | {"team": team}, **sections)
        return yaml.safe_dump(rules)

    rule = {"name": "eu", "when": "stream", "pools": ["tpu"]}
    wide, narrow = text(before, prefix_cache="shared"), text(after, classify=[rule])
    live = load_policy(narrow, "")
    assert load_policy(without_restored_access(wide, live), "") == live
    undone = load_policy(without_restored_access(narrow, load_policy(wide, "")), "")
    assert undone == live or (before, after) == (keyed("a"), keyed("b"))
