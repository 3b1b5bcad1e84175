import asyncio
import json
import time

import pytest
from aiohttp import web

from crossdock import CrossdockError
from support.engine import MODEL, answers
from support.stack import chat, collect, job_file, policy, pool, text_of
from support.waiting import until


async def test_several_models_and_routes_come_back_in_input_order(stack):
    first, second = await stack.engine(), await stack.engine(models=["other"])
    front = await stack.router(policy(pool(first, second)))
    lines = [
        {"custom_id": f"c{n}", "body": chat(f"line {n}", model="other" if n % 7 == 0 else MODEL)}
        for n in range(700)
    ]
    lines[350] = {
        "custom_id": "c350",
        "url": "/embeddings",
        "body": {"model": MODEL, "input": "ab"},
    }
    job, results = await front.run_job("\n".join(map(json.dumps, lines)).encode())
    assert (job.completed, set(job.models), dict(job.lines_by_pool)) == (
        700,
        {MODEL, "other"},
        {"gpu": 700},
    )
    assert [result["custom_id"] for result in results] == [f"c{n}" for n in range(700)]
    assert results.pop(350)["response"]["body"]["data"][0]["embedding"] == [2, 0.5]
    assert [text_of(result) for result in results] == [f"line {n}" for n in range(700) if n != 350]
    assert (len(first.seen), len(second.seen)) == (601, 99)


async def test_an_eval_stays_on_one_pool_and_each_result_says_where_it_ran(stack, engine, tpu):
    front = await stack.router(
        policy(engine, pool(tpu, max_concurrency=1), batch={"backfill": ["gpu"]})
    )
    job, results = await front.run_job(job_file(["a"] * 30), eval=True)
    assert (job.eval, job.pool, engine.seen) == (True, "tpu", [])
    ours = results[0]["crossdock"]
    assert (ours["pool"], ours["device"], ours["engine"], ours["model"]) == (
        "tpu",
        "cpu",
        "vllm",
        MODEL,
    )
    await front.admin("DrainPool", pool="tpu", drain=True)
    job = await front.client.submit_job(job_file(["a"]), eval=True, pool="tpu")
    assert "tpu" in (await front.job_reaches(job.id, lambda job: job.waiting)).waiting
    await front.admin("DrainPool", pool="tpu", drain=False)
    assert (await front.client.wait_for_job(job.id)).completed == 1
    assert engine.seen == []


async def test_retries_are_bounded_and_retry_runs_only_the_failed_lines(stack, engine):
    async def fails_odd_lines(request, body):
        if body["messages"][0]["content"] == "odd":
            return await answers(500, {"error": "CUDA error"})(request, body)
        return None

    engine.script = fails_odd_lines
    front = await stack.router(policy(engine, batch={"max_attempts": 2}))
    job, results = await front.run_job(job_file(["even", "odd"] * 50), labels={"team": "a"})
    assert (job.completed, job.failed, len(engine.seen)) == (50, 50, 150)
    assert (results[1]["crossdock"]["attempts"], results[1]["error"]["code"]) == (
        2,
        "engine_failed",
    )
    engine.script = None
    again = await front.client.wait_for_job((await front.client.retry_job(job.id)).id)
    results = await collect(front.client.results(again.id))
    assert [result["custom_id"] for result in results] == [f"id-{n}" for n in range(1, 100, 2)]
    assert (again.completed, dict(again.labels)) == (50, {"team": "a"})
    with pytest.raises(CrossdockError, match="no failed line"):
        await front.client.retry_job(again.id)


async def test_one_slow_line_does_not_hold_up_its_range(front, tpu):
    job = await front.client.submit_job(job_file(["hold", *["quick"] * 99]))
    await front.job_reaches(job.id, lambda job: job.completed == 99)
    assert len(await collect(front.client.results(job.id))) == 99
    tpu.release.set()
    assert (await front.client.wait_for_job(job.id)).completed == 100


async def test_a_paused_job_finishes_running_lines_and_starts_no_more(stack, engine):
    front = await stack.router(policy(pool(engine, max_concurrency=2)))
    job = await front.client.submit_job(job_file(["hold"] * 10))
    await until(lambda: engine.running == 2)
    assert (await front.client.pause_job(job.id)).paused
    await front.job_reaches(job.id, lambda job: job.waiting)
    engine.release.set()
    await front.job_reaches(job.id, lambda job: job.completed == 2)
    await front.run_job(job_file(["another job runs"]))
    assert len(engine.seen) == 3
    await front.client.resume_job(job.id)
    assert (await front.client.wait_for_job(job.id)).completed == 10
    assert len(engine.seen) == 11


async def test_a_new_deadline_counts_from_now(front):
    job = await front.client.submit_job(job_file(["hold"]), deadline=3600)
    assert job.deadline_at == pytest.approx(time.time() + 3600, abs=30)
    await front.client.update_job(job.id, deadline=0.1)
    assert (await front.client.wait_for_job(job.id)).status == "expired"
    with pytest.raises(CrossdockError, match="is expired"):
        await front.client.update_job(job.id, deadline=60)


async def test_a_job_shows_its_finish_time_and_a_hopeless_deadline_warns(stack):
    engine = await stack.engine(prefill=0.05)
    front = await stack.router(policy(pool(engine, max_concurrency=1)))
    job = await front.client.submit_job(job_file(["a"] * 2000, max_tokens=1))
    job = await front.job_reaches(job.id, lambda j: j.completed > 10 and j.estimated_finish_at)
    assert 80 < job.estimated_finish_at - time.time() < 600
    late = await front.client.submit_job(job_file(["a"] * 2000, max_tokens=1), deadline=10)
    assert "cannot be met" in late.warnings[0]


async def test_a_small_job_is_not_stuck_behind_a_large_one(stack):
    front = await stack.router(policy(pool(await stack.engine(prefill=0.02), max_concurrency=2)))
    large = await front.client.submit_job(job_file(["a"] * 20_000))
    await front.job_reaches(large.id, lambda job: job.completed)
    small, _ = await front.run_job(job_file(["b"] * 10))
    assert small.completed == 10
    assert (await front.client.get_job(large.id)).completed < 1000


async def test_an_idempotency_key_makes_a_repeated_submit_safe(front, tpu):
    data, key = job_file(["once"]), "../nightly/é"
    jobs = await asyncio.gather(
        *(front.client.submit_job(data, idempotency_key=key) for _ in "abc")
    )
    assert len({job.id for job in jobs}) == 1
    await front.client.wait_for_job(jobs[0].id)
    assert (await front.client.submit_job(data, idempotency_key=key)).status == "completed"
    assert len(tpu.seen) == 1
    with pytest.raises(CrossdockError, match="another file"):
        await front.client.submit_job(job_file(["twice"]), idempotency_key=key)


async def test_a_dry_run_counts_and_checks_but_stores_nothing(front):
    job = await front.client.submit_job(job_file(["x" * 400] * 3), dry_run=True)
    assert (job.id, job.status, job.total) == ("", "checked", 3)
    assert 300 <= job.estimated_prompt_tokens <= 330
    data = (
        job_file(["a"]) + json.dumps({"custom_id": "b", "body": chat("b", model="gpt-9")}).encode()
    )
    with pytest.raises(CrossdockError, match=r"line 2: .*gpt-9"):
        await front.client.submit_job(data, dry_run=True)
    assert await collect(front.client.list_jobs()) == []


async def test_a_pretty_printed_answer_stays_one_result_line(front, tpu):
    async def pretty(request, body):
        choice = {"message": {"content": "two\nlines"}, "finish_reason": "stop"}
        return web.Response(text=json.dumps({"choices": [choice]}, indent=2) + "\r\n")

    tpu.script = pretty
    _, (result,) = await front.run_job(job_file(["hi"]))
    assert text_of(result) == "two\nlines"
