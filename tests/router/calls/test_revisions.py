"""Work that requires a revision runs only on those weights, and answers name theirs."""

import asyncio
import json

import pytest

from support.engine import MODEL, answers
from support.stack import chat, collect, job_file, policy, pool, text_of
from support.waiting import until
from support.writer import Writer, answer_to


@pytest.fixture
async def engine(stack):
    engine = await stack.engine(Writer)
    engine.version = "step-1"
    return engine


@pytest.fixture
async def front(stack, engine):
    front = await stack.router(policy(engine))
    await front.post(chat("hello"), x_crossdock_revision="step-1", x_crossdock_lane="batch")
    return front


def revisions(results):
    return {result["crossdock"].get("revision") for result in results}


async def test_a_pools_key_chooses_the_pool_and_is_named(stack):
    old, new = await stack.engine(Writer), await stack.engine(Writer)
    rules = policy(pool(old, revision="old"), pool(new, revision="new"))
    rules["lanes"]["batch"]["pools"] = ["gpu", "tpu"]
    front = await stack.router(rules)
    for options in ({}, {"eval": True}):
        job, results = await front.run_job(job_file(["a"] * 20), revision="new", **options)
        assert (dict(job.lines_by_pool), revisions(results)) == ({"tpu": 20}, {"new"})
    for stream in (False, True):
        reply = await front.post(chat("a", stream=stream))
        assert reply.headers["x-crossdock-revision"] == "old"
    reply = await front.client.generate("a", model=MODEL, lane="batch", revision="new")
    assert (reply.route.pool, reply.route.revision) == ("tpu", "new")
    assert not any("revision" in seen.body for seen in new.seen)


async def test_embedding_and_reranking_over_grpc_can_require_a_revision(stack):
    old, new = await stack.engine(), await stack.engine()
    pools = pool(old, revision="old"), pool(new, revision="new")
    front = await stack.router(policy(*pools, interactive={"pools": ["gpu", "tpu"]}))
    for revision, engine in ("old", old), ("new", new):
        embedded = await front.client.embed(["a"], model=MODEL, revision=revision)
        engine.script = answers(200, {"results": [{"index": 0, "relevance_score": 0.9}]})
        ranked = await front.client.rerank("a", ["b"], model=MODEL, revision=revision)
        assert (embedded.route.revision, ranked.route.revision) == (revision, revision)
    assert not any("revision" in seen.body for seen in new.seen)


async def test_a_job_waits_until_the_policy_has_its_revision(stack, engine):
    front = await stack.router(policy(pool(engine, revision="old")))
    ran = await front.cli("batch", "submit", "-", "--revision", "new", stdin=job_file(["a"]))
    job = await front.job_reaches(ran.out.strip(), lambda job: "revision 'new'" in job.waiting)
    assert job.completed == 0
    await front.apply(policy(pool(engine, revision="new")))
    await front.client.wait_for_job(job.id, timeout=30)
    assert revisions(await collect(front.client.results(job.id))) == {"new"}


async def test_work_waits_until_an_idle_engine_loads_its_version(front, engine):
    file = await front.openai.files.create(file=("a.jsonl", job_file(["a"] * 3)), purpose="batch")
    batch = await front.openai.batches.create(
        input_file_id=file.id,
        endpoint="/v1/chat/completions",
        completion_window="1h",
        extra_body={"crossdock": {"revision": "step-2"}},
    )
    headers = {"x_crossdock_revision": "step-2", "x_crossdock_lane": "batch"}
    call = asyncio.create_task(front.post(chat("a"), **headers))
    await front.job_reaches(batch.id, lambda job: "revision 'step-2'" in job.waiting)
    assert not call.done()
    engine.version = "step-2"
    assert (await call).headers["x-crossdock-revision"] == "step-2"
    await front.client.wait_for_job(batch.id, timeout=30)
    assert revisions(await collect(front.client.results(batch.id))) == {"step-2"}


async def test_a_call_that_waits_in_vain_is_told_what_for(front):
    reply = await front.post(chat("a"), x_crossdock_revision="gone", x_crossdock_deadline="0.2s")
    assert reply.status >= 400 and b"no endpoint has revision 'gone'" in reply.content_bytes


async def test_a_line_that_an_update_overtakes_runs_again_on_its_revision(stack):
    engines = [await stack.engine(Writer, token=0.01) for _ in range(2)]
    for engine in engines:
        engine.version = "step-1"
    front = await stack.router(policy(pool(*engines, max_concurrency=1)))
    job = await front.client.submit_job(job_file(["write 80"] * 2), revision="step-1")
    await until(lambda: any("write" in seen.prompt for seen in engines[0].seen))
    engines[0].version = "step-2"
    await front.client.wait_for_job(job.id, timeout=30)
    results = await collect(front.client.results(job.id))
    assert revisions(results) == {"step-1"}
    assert [text_of(result) for result in results] == [answer_to("write 80")] * 2
    assert sum("write" in seen.prompt for seen in engines[1].seen) == 2


async def test_an_answer_is_named_by_the_engines_word_and_not_by_the_last_probe(front, engine):
    engine.version = "step-2"
    reply = await front.post(chat("a"))
    assert reply.headers["x-crossdock-revision"] == "step-2"
    assert json.loads(reply.content_bytes)["choices"][0].get("weight_versions") is None
    asked = json.loads((await front.post(chat("a", return_weight_versions=True))).content_bytes)
    assert asked["choices"][0]["weight_versions"] == [{"version": "step-2"}]


@pytest.mark.parametrize("fields", [{}, {"n": 1, "seed": 1}, {"logprobs": True}])
async def test_a_mixed_answer_that_requires_nothing_names_both(front, engine, fields):
    engine.token = 0.01
    read = engine.tokens_read
    job = await front.client.submit_job(job_file(["write 80"], **fields))
    await until(lambda: engine.tokens_read > read)
    engine.version = "step-2"
    await front.client.wait_for_job(job.id, timeout=30)
    assert revisions(await collect(front.client.results(job.id))) == {"step-1,step-2"}


async def test_a_stream_that_an_update_overtakes_ends_in_an_error(front, engine):
    engine.token = 0.01
    body = chat("write 80", stream=True)
    call = asyncio.create_task(front.post(body, x_crossdock_revision="step-1"))
    written = engine.tokens_written
    await until(lambda: engine.tokens_written > written)
    engine.version = "step-2"
    assert b"no longer those of revision step-1" in (await call).content_bytes
