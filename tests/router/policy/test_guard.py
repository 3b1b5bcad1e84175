"""Callers cannot steer the guard, and a rollback gives no access back."""

import hashlib

import pytest
import yaml

from crossdock import CrossdockError
from crossdock_policies.policy.load import load_policy
from crossdock_router.policy.rollback import without_restored_access
from support.engine import answers
from support.stack import chat, policy
from support.waiting import until

GUARD = {"guard": {"seconds": 300}, "key": "admin"}


def key(text):
    return {"key_sha256": hashlib.sha256(text.encode()).hexdigest()}


ADMIN = {"admin": key("admin") | {"admin": True}}


async def status(front, who, text="hi", **fields):
    return (await front.post(chat(text, **fields), authorization=f"Bearer {who}")).status


async def judged(front):
    """The live version once the guard has seen every call so far."""
    await front.admin("GetReport", key="admin")
    await front.router._guard.check()
    return front.router.live.current.version


async def test_no_caller_can_make_the_guard_roll_back(stack, engine):
    team = {"team": key("team") | {"models": ["parrot", "gone"]}}
    spent = {"spent": key("spent") | {"tokens_per_month": 1}}
    front = await stack.router(policy(engine, tenants=ADMIN | team | spent | {"old": key("old")}))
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


async def test_an_edit_that_takes_a_model_from_its_callers_is_rolled_back(stack, engine):
    front = await stack.router(policy(engine, aliases={"old": "parrot"}, tenants=ADMIN))
    assert await status(front, "admin", model="old") == 200
    await front.apply(policy(engine, tenants=ADMIN), **GUARD)
    for _ in range(10):
        await status(front, "admin", model="old")
    await until(lambda: front.router.live.current.version == 3)


async def test_the_guard_undoes_harm_but_not_a_revocation(stack, engine, tpu):
    tpu.script = answers(500, {"error": "broken"})
    front = await stack.router(policy(engine, tenants=ADMIN | {"old": key("old")}))
    await front.apply(policy(tpu, tenants=ADMIN), **GUARD)
    for _ in range(10):
        await status(front, "admin")
    await until(lambda: front.router.live.current.version == 3)
    assert [await status(front, "admin"), await status(front, "old")] == [200, 401]


async def test_only_a_forced_rollback_revives_a_key(stack, engine):
    front = await stack.router(policy(engine, tenants=ADMIN | {"old": key("old")}))
    await front.apply(policy(engine, tenants=ADMIN), key="admin")
    with pytest.raises(CrossdockError, match="only give back access"):
        await front.admin("RollbackPolicy", key="admin")
    await front.admin("RollbackPolicy", key="admin", force=True)
    assert await status(front, "old") == 200


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({"keys": [key("a"), key("b")]}, {"keys": [key("b")]}),
        (key("a"), key("b")),
        (key("a") | {"admin": True}, key("a")),
        (key("a"), key("a") | {"pools": ["tpu"], "models": ["m"], "lane": "batch"}),
        (key("a") | {"usd_per_month": 9}, key("a") | {"usd_per_month": 5, "tokens_per_minute": 7}),
    ],
)
def test_a_rollback_keeps_every_narrowing_and_undoes_every_widening(before, after):
    def text(team, **sections):
        rules = policy("http://gpu", "http://tpu", tenants=ADMIN | {"team": team}, **sections)
        return yaml.safe_dump(rules)

    rule = {"name": "eu", "when": "stream", "pools": ["tpu"]}
    wide, narrow = text(before), text(after, classify=[rule], prefix_cache="per_tenant")
    live = load_policy(narrow, "")
    assert load_policy(without_restored_access(wide, live), "") == live
    undone = load_policy(without_restored_access(narrow, load_policy(wide, "")), "")
    assert undone == live or (before, after) == (key("a"), key("b"))
