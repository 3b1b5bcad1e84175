import asyncio
import hashlib
import json

import pytest

from support.engine import MODEL, answers, chunk, event, sends
from support.stack import chat, collect, job_file, policy, pool, text_of
from support.waiting import until
from support.writer import Writer, answer_to

LONG = "write 300"
RESUMED = {"kv_transfer_params", "continue_final_message"}


@pytest.fixture
async def writers(stack):
    return [await stack.engine(Writer, token=0.004) for _ in range(2)]


def resumed(*writers):
    return [s.body for writer in writers for s in writer.seen if RESUMED & s.body.keys()]


async def streamed_text(front, text=LONG, **options):
    replies = await collect(front.client.stream_generate(text, model=MODEL, **options))
    return "".join(reply.text for reply in replies), replies[-1]


async def kinds(front):
    return {row.kind: row for row in (await front.admin("GetReport")).rows}


@pytest.mark.parametrize("stalls", [False, True])
async def test_a_grpc_call_outlives_an_engine_that_dies_or_stalls(stack, writers, stalls):
    front = await stack.router(policy(pool(*writers, timeout="500ms")))
    writers[0].cuts = writers[1].cuts = [20]
    writers[0].stalls = writers[1].stalls = stalls
    text, last = await streamed_text(front, "write 50")
    assert (text, last.finish_reason) == (answer_to("write 50"), "stop")
    assert (last.usage.prompt_tokens, last.usage.completion_tokens) == (8, 51)
    assert len(resumed(*writers)) == 1


@pytest.mark.parametrize(
    ("fields", "headers", "features"),
    [
        ({"seed": 1}, {}, []),
        ({"presence_penalty": 0.5}, {}, []),
        ({"repetition_penalty": 1.1}, {}, []),
        ({"response_format": {"type": "json_object"}}, {}, []),
        ({"tool_choice": "required"}, {}, []),
        ({"n": 2}, {}, []),
        ({"stop": "x", "tools": [{}]}, {}, []),
        ({}, {"x_crossdock_resume": "false"}, []),
        ({}, {}, ["-resume"]),
    ],
)
async def test_what_cannot_be_resumed_faithfully_fails_or_starts_again(
    stack, writers, fields, headers, features
):
    front = await stack.router(policy(pool(*writers, features=features)))
    writers[0].cuts = writers[1].cuts = cuts = [5]
    stream = await front.post(chat("write 20", stream=True, **fields), **headers)
    assert b'"error"' in stream.content_bytes and b"[DONE]" not in stream.content_bytes
    cuts.append(5)
    whole = await front.post(chat("write 20", **fields), x_crossdock_lane="batch", **headers)
    assert (await whole.json())["choices"][0]["message"]["content"] == answer_to("write 20")
    assert not cuts and not resumed(*writers)


async def test_an_answer_crosses_from_one_kind_of_engine_to_another_by_its_text(stack, writers):
    other = await stack.engine(Writer, by_ids=False)
    rules = policy(writers[0], pool(other, engine="sglang"), interactive={"spill": ["tpu"]})
    front = await stack.router(rules)
    writers[0].cuts = [20]
    text, last = await streamed_text(front, "write 50", max_tokens=40)
    assert text == " ".join(answer_to("write 50").split()[:40])
    assert (last.route.pool, last.usage.completion_tokens) == ("tpu", 40)
    assert resumed(other)[0]["continue_final_message"]


async def test_an_engine_that_ignores_the_ids_repeats_no_text(stack, writers):
    old = await stack.engine(Writer, by_ids=False)
    front = await stack.router(policy(writers[0], old, interactive={"spill": ["tpu"]}))
    writers[0].cuts = [20]
    assert (await streamed_text(front, "write 50"))[0] == answer_to("write 50")
    assert [RESUMED & body.keys() for body in resumed(old)] == [
        {"kv_transfer_params"},
        {"continue_final_message"},
    ]


async def test_a_preempted_line_goes_on_and_only_reading_it_again_costs_extra(stack, writers):
    gpu = writers[0]
    rules = policy(pool(gpu, max_concurrency=1, usd_per_endpoint_hour=3600))
    rules["tenants"] = {
        "team": {
            "key_sha256": hashlib.sha256(b"key").hexdigest(),
            "admin": True,
            "tokens_per_month": 10**6,
        }
    }
    front = await stack.router(rules)
    front.client = front.client_for("key")
    job = await front.client.submit_job(job_file([LONG]))
    for tokens in (40, 80, 120, 160):  # more often than max_preemptions
        await until(lambda tokens=tokens: gpu.tokens_written > tokens)
        await front.client.generate("hi")
    await front.client.wait_for_job(job.id)
    (result,) = await collect(front.client.results(job.id))
    assert text_of(result) == answer_to(LONG)
    usage, ours = result["response"]["body"]["usage"], result["crossdock"]
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (9, 301)
    assert (ours["resumes"], ours["preemptions"], ours["attempts"]) == (4, 4, 1)
    assert "pools" not in ours

    rows = await kinds(front)
    assert "preempted" not in rows
    work, reread = rows["work"], rows["reread"]
    assert (work.requests, work.prompt_tokens, work.completion_tokens) == (
        5,
        9 + 4 * 4,
        301 + 4 * 2,
    )
    assert (reread.requests, reread.completion_tokens) == (4, 0)
    assert reread.prompt_tokens > 300 and reread.usd > 0
    (month,) = await front.router.redis.command("KEYS", "*:tokens:????-??")
    used = await front.router.redis.command("HGET", month, "team")
    assert json.loads(used)[0] == work.prompt_tokens + work.completion_tokens


@pytest.mark.parametrize("stream", [False, True])
async def test_chat_preempts_a_batch_call_which_then_goes_on(stack, writers, stream):
    gpu = writers[0]
    front = await stack.router(policy(pool(gpu, max_concurrency=1)))

    async def whole():
        return (await front.client.generate(LONG, lane="batch")).text, None

    call = asyncio.create_task(streamed_text(front, lane="batch") if stream else whole())
    await until(lambda: gpu.tokens_written > 50)
    await front.client.generate("hi")
    assert not call.done()
    assert (await call)[0] == answer_to(LONG)
    assert len(resumed(gpu)) == 1


async def test_a_stream_that_no_engine_could_go_on_with_is_left_to_run(stack):
    gpu = await stack.engine(Writer, token=0.004, by_ids=False)
    front = await stack.router(policy(pool(gpu, engine="sglang", max_concurrency=1)))
    thought = "[think]" + "hmm " * 100 + "[/think]Yes."
    call = asyncio.create_task(streamed_text(front, thought, lane="batch"))
    await until(lambda: gpu.tokens_written > 20)
    await front.client.generate("hi")
    assert ((await call)[0], gpu.aborted) == ("Yes.", 0)


async def test_draining_a_pool_moves_its_lines_but_no_eval(stack, writers):
    gpu, tpu = writers
    front = await stack.router(policy(gpu, tpu, batch={"backfill": ["gpu"]}))
    jobs = [await front.client.submit_job(job_file(["write 700"]), eval=e) for e in (False, True)]
    await until(lambda: tpu.running == 2 and tpu.tokens_written > 50)
    await front.admin("DrainPool", pool="tpu", drain=True)
    ours = []
    for job in jobs:
        await front.client.wait_for_job(job.id)
        (result,) = await collect(front.client.results(job.id))
        assert text_of(result) == answer_to("write 700")
        ours.append((result["crossdock"].get("pools"), result["crossdock"]["resumes"]))
    assert ours == [(["tpu", "gpu"], 1), (None, 0)]


async def test_a_line_may_take_longer_than_the_timeout_while_it_writes(stack, writers):
    front = await stack.router(policy(pool(writers[0], timeout="300ms")))
    _, (result,) = await front.run_job(job_file(["write 400"], seed=1))
    assert (text_of(result), result["crossdock"]["attempts"]) == (answer_to("write 400"), 1)


async def test_a_line_keeps_its_exact_usage_on_an_engine_that_refuses_stream_options(front, tpu):
    async def refuses(request, body):
        if "stream_options" in body:
            return await answers(422, {"detail": "unknown field stream_options"})(request, body)
        return None

    tpu.script = refuses
    job, (result,) = await front.run_job(job_file(["one two three"]))
    assert (text_of(result), job.usage.completion_tokens) == ("one two three", 3)
    assert "stream" not in tpu.seen[-1].body


async def test_a_chunk_that_cannot_be_recorded_still_reaches_a_streams_caller(front, engine):
    odd = chunk() | {"choices": [{"delta": "text"}]}
    engine.script = sends(event(odd), event(chunk(finish="stop")))
    stream = (await front.post(chat("hi", stream=True))).content_bytes
    assert stream.startswith(event(odd)) and stream.endswith(b"[DONE]\n\n")


async def test_an_eval_call_is_not_resumed_in_another_pool(stack, writers):
    first, second = writers
    front = await stack.router(policy(first, second, interactive={"pools": ["gpu", "tpu"]}))
    first.cuts, first.stalls = [5], True
    asked = chat(LONG, stream=True)
    headers = {"x_crossdock_lane": "interactive", "x_crossdock_eval": "true"}
    call = asyncio.create_task(front.post(asked, **headers))
    await until(lambda: first.tokens_written == 5)
    first.models = ["another"]
    await until(lambda: "another" in front.router.slots.models())
    await first.stop()
    assert b'"error"' in (await call).content_bytes
    assert not second.seen
