import asyncio
import itertools

import pytest

from crossdock import CrossdockError
from crossdock_router.policy.guard import harm
from crossdock_router.telemetry.timeline import Health
from support.engine import answers
from support.stack import chat, collect, job_file, keyed, policy, pool
from support.waiting import until


class Load:
    """Callers who stream without pause, and keep every failure."""

    def __init__(self, fronts, callers=4):
        self.pools, self.failures = [], []
        self._running = True
        cycle = itertools.cycle(fronts)
        self._tasks = [asyncio.create_task(self._call(next(cycle))) for _ in range(callers)]

    async def _call(self, front):
        while self._running:
            try:
                replies = await collect(front.client.stream_generate("a b c", model="parrot"))
                self.pools.append(replies[-1].route.pool)
            except CrossdockError as error:
                self.failures.append(str(error))

    async def stop(self):
        self._running = False
        await asyncio.gather(*self._tasks)


def only(name, engine):
    return {
        "version": 1,
        "pools": {name: pool(engine)},
        "lanes": {"interactive": {"pools": [name]}},
    }


@pytest.mark.full
async def test_fifty_applies_and_rollbacks_on_two_loaded_replicas_fail_no_call(stack):
    old, new = await stack.engine(token=0.01), await stack.engine(token=0.01)
    redis = await stack.redis()
    fronts = [await stack.router(only("old", old), redis) for _ in range(2)]
    job = await fronts[0].client.submit_job(job_file(["a b c d"] * 3000))
    load = Load(fronts)
    for number in range(50):
        editor, other = fronts[number // 2 % 2], fronts[1 - number // 2 % 2]
        if number % 2:
            version = (await editor.admin("RollbackPolicy")).version
        else:
            version = (await editor.apply(only("new", new))).version
        assert version == number + 2
        await until(lambda: other.router.live.current.version == version)  # noqa: B023
    await load.stop()
    assert load.failures == []
    assert set(load.pools) == {"old", "new"}
    job = await fronts[1].client.wait_for_job(job.id)
    assert (job.completed, job.failed) == (3000, 0)


async def test_an_edit_waits_for_a_new_pool_that_is_slow_to_answer(stack, engine, tpu):
    stack.use_timings(first_probe_timeout=0)
    front = await stack.router(only("old", engine))
    tpu.awake.clear()
    load, edit = Load([front]), asyncio.create_task(front.apply(only("new", tpu)))
    await until(lambda: "new" in {endpoint.pool for endpoint in front.router.endpoints.all()})
    served = len(load.pools)
    await until(lambda: len(load.pools) > served + 20 or load.failures)
    tpu.awake.set()
    await edit
    await until(lambda: "new" in load.pools)
    await load.stop()
    assert load.failures == []


async def test_a_removed_pool_finishes_its_calls(stack, engine, tpu):
    front = await stack.router(only("old", engine))
    call = asyncio.create_task(front.client.generate("hold on"))
    await until(lambda: engine.running)
    await front.apply(only("new", tpu))
    assert (await front.client.generate("hi")).route.pool == "new"
    await front.router.endpoints.sweep()
    engine.release.set()
    assert ((await call).text, (await call).route.pool) == ("hold on", "old")


async def test_only_one_of_two_edits_of_the_same_version_wins(stack, engine):
    redis = await stack.redis()
    fronts = [await stack.router(policy(engine), redis) for _ in range(2)]
    edits = [
        front.apply(policy(engine, aliases={name: "parrot"}), if_version=1, author=name, note="why")
        for front, name in zip(fronts, "ab", strict=True)
    ]
    outcomes = await asyncio.gather(*edits, return_exceptions=True)
    won, lost = sorted(outcomes, key=lambda outcome: isinstance(outcome, CrossdockError))
    assert f"version 2 (apply by {won.author})" in str(lost)
    history = (await fronts[1].admin("ListPolicyVersions")).versions
    assert [(v.version, v.source) for v in history] == [(2, "apply"), (1, "file")]
    assert (history[0].author, history[0].note) == (won.author, "why")


async def test_a_bad_or_unlocking_edit_is_refused(stack, engine):
    key = keyed("k")
    front = await stack.router(policy(engine, tenants={"infra": key | {"admin": True}}))
    for rules, cause in (
        (policy(engine, tenants={"infra": key}), "removes the last admin"),
        (policy(engine), "removes `tenants`"),
        (policy(engine, tenants={"a": {"key_env": "NOT_SET", "admin": True}}), "NOT_SET"),
        (policy(engine, interactive={"pools": ["gpus"]}), r"policy:\d+:\d+: .*gpus"),
    ):
        with pytest.raises(CrossdockError, match=cause):
            await front.apply(rules, key="k")
    assert (await front.apply(policy(engine), key="k", force=True)).version == 2
    assert (await front.post(chat("hi"))).status == 200


@pytest.mark.parametrize("fault", ["errors", "first-token time"])
@pytest.mark.full
async def test_a_guarded_edit_that_does_harm_rolls_itself_back(stack, engine, fault):
    bad = await stack.engine(prefill=0.4)
    if fault == "errors":
        bad.script = answers(500, {"error": "broken"})
    redis = await stack.redis()
    editor, other = [await stack.router(only("good", engine), redis) for _ in range(2)]
    engine.prefill = 0.01
    load = Load([other], callers=8)

    async def has_baseline():
        return (await editor.router.timeline.baseline()).timed_calls > 200

    await until(has_baseline)
    await editor.apply(only("bad", bad), guard={"seconds": 300})
    await editor.stop()  # the guard does not depend on who applied the edit
    await until(lambda: other.router.live.current.version == 3)
    await load.stop()
    latest = (await other.admin("ListPolicyVersions")).versions[0]
    assert latest.source == "guard" and fault in latest.note
    assert (await other.client.generate("hi")).route.pool == "good"


@pytest.mark.parametrize(
    ("before", "after", "harmful"),
    [
        (Health(1000, 0), Health(1000, 2), False),
        (Health(1000, 100), Health(1000, 120), False),
        (Health(1000, 300), Health(6, 4), False),
        (Health(1000, 100), Health(1000, 300), True),
        (Health(), Health(3, 3), True),
        (Health(99, 0, 99, 0.2), Health(99, 0, 99, 0.3), False),
        (Health(99, 0, 99, 0.2), Health(5, 0, 5, 9.0), False),
        (Health(99, 0, 99, 0.2), Health(99, 0, 99, 0.5), True),
        (Health(), Health(99, 0, 99, 0.9), False),
        (Health(), Health(99, 0, 99, 1.1), True),
    ],
)
def test_the_guard_acts_on_harm_and_not_on_noise(before, after, harmful):
    assert bool(harm(before, after, goal=1.0)) is harmful


@pytest.mark.full
async def test_an_edit_reaches_every_replica_while_redis_is_down(stack, engine):
    redis = await stack.redis()
    editor, other = [await stack.router(only("old", engine), redis) for _ in range(2)]
    redis.kill()
    await editor.apply(only("new", engine))
    await until(lambda: "new" in other.router.live.current.policy.pools)
