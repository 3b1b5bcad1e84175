import asyncio

import pytest

from support.engine import MODEL, answers, chunk
from support.stack import chat, collect, job_file, policy, pool, text_of
from support.waiting import until


async def test_a_call_fails_over_before_its_first_byte(stack):
    broken, good = await stack.engine(), await stack.engine()
    broken.script = answers(500, {"error": {"message": "CUDA error"}})
    front = await stack.router(policy(pool(broken, good)))
    replies = await asyncio.gather(
        *(front.post(chat(f"n {n}", stream=n % 2 == 0)) for n in range(8))
    )
    assert [reply.status for reply in replies] == [200] * 8
    assert broken.seen and good.answered == 8


@pytest.mark.parametrize(
    ("status", "body", "ours", "cause"),
    [
        (500, {"error": {"message": "CUDA error"}}, 502, "CUDA error"),
        (422, {"detail": "Unexpected fields"}, 400, "Unexpected fields"),
        (429, {"error": "slow down"}, 429, "slow down"),
        (401, {"error": {"message": "bad key sk-secret"}}, 502, "refused the router's key"),
        (200, {"error": {"message": "late failure"}}, 502, "late failure"),
        (200, chunk("Hel"), 502, "no finish reason"),
        (200, chunk("Hel", "abort"), 502, "gave up"),
        (200, "just text", 502, "not OpenAI-shaped"),
    ],
)
async def test_every_engine_failure_is_an_error_in_openais_shape(
    front, engine, status, body, ours, cause
):
    fails = answers(status, body, {"retry-after": "7"})

    async def fails_the_caller_alone(request, asked):
        return await fails(request, asked) if asked == chat("hi") else None

    engine.script = fails_the_caller_alone
    response = await front.post(chat("hi"))
    message = (await response.json())["error"]["message"]
    assert response.status == ours
    assert cause in message and "sk-secret" not in message
    assert response.headers.get("retry-after") == ("7" if ours == 429 else None)
    assert len(engine.seen) == (1 if 400 <= status < 500 else 3), "only a failure is retried"
    (endpoint,) = (await front.client.list_pools())[0].endpoints
    assert endpoint.healthy and ("in the interactive lane" in endpoint.problem) == (status == 429)


async def test_a_full_pool_queues_up_to_its_bound_and_then_says_when_to_retry(stack, engine):
    front = await stack.router(
        policy(pool(engine, max_concurrency=1), interactive={"max_queue": 2})
    )
    calls = [asyncio.create_task(front.post(chat("hold"))) for _ in range(4)]
    (refused,), _ = await asyncio.wait(calls, return_when=asyncio.FIRST_COMPLETED)
    assert refused.result().status == 429
    assert int(refused.result().headers["retry-after"]) >= 1
    engine.release.set()
    assert sorted(reply.status for reply in await asyncio.gather(*calls)) == [200, 200, 200, 429]
    assert engine.peak == 1


async def test_a_batch_caller_gets_a_503_at_max_wait_or_its_own_deadline(stack, engine, tpu):
    front = await stack.router(
        policy(engine, pool(tpu, max_concurrency=1), batch={"max_wait": "1s"})
    )
    blocker = asyncio.create_task(front.post(chat("hold"), x_crossdock_lane="batch"))
    await until(lambda: tpu.running)
    for hint in ({}, {"x_crossdock_deadline": "200ms"}):
        response = await front.post(chat("hi"), x_crossdock_lane="batch", **hint)
        assert (response.status, "retry-after" in response.headers) == (503, True)
    tpu.release.set()
    assert (await blocker).status == 200


@pytest.mark.parametrize(
    ("fields", "headers", "rule"),
    [
        ({"metadata": {"job": "eval"}}, {}, "nightly evals"),
        ({}, {"x_crossdock_labels": "job=eval, team=a"}, "nightly evals"),
        ({"service_tier": "flex"}, {}, "signal:flex"),
        ({}, {"x_irid": "1"}, "signal:eval"),
        ({}, {"x_crossdock_deadline": "30m"}, "signal:deadline"),
    ],
)
async def test_rules_and_signals_choose_the_batch_lane(stack, engine, tpu, fields, headers, rule):
    rules = [{"name": "nightly evals", "when": 'labels.job == "eval"', "lane": "batch"}]
    front = await stack.router(policy(engine, tpu, classify=rules))
    response = await front.post(chat("hi", **fields), **headers)
    assert response.headers["x-crossdock-pool"] == "tpu"
    assert response.headers["x-crossdock-rule"] == rule


async def test_work_never_goes_to_a_pool_that_lacks_a_feature_it_needs(stack, engine, tpu):
    rules = policy(
        pool(engine, engine="llamacpp"),
        pool(tpu, engine="transformers", features=["fp4"]),
        interactive={"pools": ["gpu", "tpu"]},
        classify=[{"name": "small", "when": '"fp4" in labels', "needs": ["fp4"]}],
    )
    front = await stack.router(rules)
    for _ in range(3):
        assert (await front.post(chat("hi", n=2))).headers["x-crossdock-pool"] == "gpu"
        tagged = await front.post(chat("hi"), x_crossdock_labels="fp4=1")
        assert tagged.headers["x-crossdock-pool"] == "tpu"
    scoring = {"model": MODEL, "prompt": "hi", "echo": True, "logprobs": 0, "max_tokens": 5}
    response = await front.post(scoring, "/v1/completions")
    assert response.status == 400
    assert "prompt_logprobs" in (await response.json())["error"]["message"]


@pytest.mark.parametrize(
    ("settings", "sent"),
    [
        ({"engine": "crossdock"}, [0, 100]),
        ({"engine": "vllm"}, [None, None]),
        ({"engine": "vllm", "priority": "low_first"}, [0, 100]),
        ({"engine": "sglang", "priority": "high_first"}, [100, 0]),
    ],
)
async def test_priority_is_passed_in_the_engines_dialect(stack, engine, settings, sent):
    front = await stack.router(policy(pool(engine, **settings)))
    await front.post(chat("hi"))
    await front.run_job(job_file(["hi"]))
    assert [seen.body.get("priority") for seen in engine.seen] == sent


async def test_chat_preempts_backfill_and_the_line_runs_again_uncharged(stack, engine):
    rules = policy(pool(engine, max_concurrency=2), pool(), batch={"backfill": ["gpu"]})
    front = await stack.router(rules)
    job = await front.client.submit_job(job_file(["hold a", "hold b"]))
    await until(lambda: engine.running == 2)
    assert (await front.client.generate("right now")).text == "right now"
    assert (engine.aborted, engine.peak) == (1, 2)
    engine.release.set()
    await front.client.wait_for_job(job.id)
    results = await collect(front.client.results(job.id))
    assert [text_of(result) for result in results] == ["hold a", "hold b"]
    assert sorted((r["crossdock"]["attempts"], r["crossdock"]["preemptions"]) for r in results) == [
        (1, 0),
        (1, 1),
    ]
    kinds = {row.kind: row.requests for row in (await front.admin("GetReport")).rows}
    assert (kinds["work"], kinds["preempted"]) == (3, 1)


async def test_a_batch_caller_who_has_received_bytes_and_cannot_resume_is_never_preempted(stack):
    engine = await stack.engine(token=0.02)
    front = await stack.router(policy(pool(engine, max_concurrency=1, features=["-resume"])))
    stream = front.client.stream_generate("word " * 20, lane="batch")
    first = await anext(stream)
    urgent = asyncio.create_task(front.client.generate("now"))
    assert (first.text + "".join(r.text for r in await collect(stream))).split() == ["word"] * 20
    assert ((await urgent).text, engine.aborted) == ("now", 0)


async def test_chat_spills_when_its_own_pool_is_down_but_an_eval_does_not(stack, engine, tpu):
    front = await stack.router(
        policy(engine, tpu, interactive={"spill": ["tpu"], "ttft_p95": "1s"})
    )
    await engine.stop()
    route = (await front.client.generate("hi", model=MODEL)).route
    assert (route.pool, route.via) == ("tpu", "spill")
    response = await front.post(chat("hi"), x_crossdock_lane="interactive", x_crossdock_eval="true")
    assert response.status == 503


async def test_a_shared_prefix_stays_on_one_endpoint(stack):
    engines = [await stack.engine() for _ in range(4)]
    front = await stack.router(policy(pool(*engines)))
    for number in range(8):
        await front.post(chat("the same long preamble " * 300 + str(number)))
    assert sorted(len(engine.seen) for engine in engines) == [0, 0, 0, 8]
