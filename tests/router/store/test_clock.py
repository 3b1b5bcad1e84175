import hashlib
import time
from datetime import timedelta

import pytest

from crossdock_router.store import clock
from support.stack import chat, collect, job_file, policy
from support.waiting import until

DAY = 86400


async def skewed_replica(stack, rules, redis, seconds, *flags):
    folder = stack.path("skew")
    folder.mkdir()
    (folder / "sitecustomize.py").write_text(
        "import time\n"
        "true_ns = time.time_ns\n"
        f"time.time_ns = lambda: true_ns() + {seconds} * 10**9\n"
        "time.time = lambda: time.time_ns() / 1e9\n"
    )
    return await stack.router_process(rules, *flags, redis=redis, PYTHONPATH=str(folder))


@pytest.mark.parametrize("seconds", [32 * DAY, pytest.param(-32 * DAY, marks=pytest.mark.full)])
@pytest.mark.full
async def test_a_skewed_replica_is_a_problem_and_harms_nothing(stack, engine, seconds):
    key = hashlib.sha256(b"k").hexdigest()
    tenants = {"a": {"key_sha256": key, "admin": True, "tokens_per_month": 1000}}
    redis, rules = await stack.redis(), policy(engine, tenants=tenants)
    sound = await stack.router(rules, redis)
    client = sound.client_for("k")
    finished = await client.submit_job(job_file(["kept"]))
    await client.wait_for_job(finished.id, timeout=60)
    running = await client.submit_job(job_file(["hold"]), deadline=timedelta(hours=1))
    skewed = await skewed_replica(stack, rules, redis, seconds)
    own = await skewed.client_for("k").submit_job(job_file(["hold"]), deadline=timedelta(hours=1))

    async def problems():
        return [each.kind for each in (await sound.admin("ListProblems", key="k")).problems]

    async def is_noticed():
        return "clock_skewed" in await problems()

    await until(is_noticed)
    engine.release.set()
    for job in (running, own):
        assert (await client.wait_for_job(job.id, timeout=60)).completed == 1
    assert len(await collect(client.results(finished.id))) == 1
    assert (await skewed.post(chat("word " * 1000), authorization="Bearer k")).status == 200

    async def is_over_budget():
        return "budget_spent" in await problems()

    await until(is_over_budget)


def test_a_slow_reply_does_not_move_the_clock_but_a_wrong_time_does(monkeypatch):
    monkeypatch.setattr(clock, "_offset", clock._offset)
    before = clock.skew()
    clock.adjust(clock.now() - 2, asked_at=time.monotonic() - 3)
    assert clock.skew() == pytest.approx(before, abs=0.5)
    clock.adjust(time.time() + 40 * DAY, asked_at=time.monotonic())
    assert clock.skew() == pytest.approx(-40 * DAY, abs=1)
    assert clock.at_the_earliest() == pytest.approx(time.time(), abs=1)
