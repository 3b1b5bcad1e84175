import asyncio
import hashlib

import pytest

from crossdock_policies.tuning import DEFAULT_TIMINGS
from crossdock_router.store import clock, keys
from support.engine import MODEL, answers, chunk, event, sends
from support.stack import chat, collect, job_file, policy, pool, text_of
from support.waiting import until
from support.writer import Generation, Writer, answer_to

LONG = "write 300"
RESUMED = {"kv_transfer_params", "continue_final_message"}
THOUGHT = "[think]" + "hmm " * 100 + "[/think]Yes."


@pytest.fixture(autouse=True)
def nothing_is_short(stack):
    stack.use_timings(short_seconds=0)


@pytest.fixture
async def writers(stack):
    return [await stack.engine(Writer, token=0.004, parses=False) for _ in range(2)]


def resumed(*writers):
    def continues(body):
        return RESUMED & body.keys() or Generation({"prompt": body.get("token_ids", [])}).before

    return [seen.body for writer in writers for seen in writer.seen if continues(seen.body)]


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
        ({"bad_words": ["x"]}, {}, []),
        ({}, {"x_crossdock_resume": "false"}, []),
        ({}, {}, ["-resume"]),
    ],
)
async def test_what_cannot_be_resumed_faithfully_fails_or_is_sent_whole(
    stack, writers, fields, headers, features
):
    front = await stack.router(policy(pool(*writers, features=features)))
    writers[0].cuts = writers[1].cuts = cuts = [5]
    stream = await front.post(chat("write 20", stream=True, **fields), **headers)
    assert b'"error"' in stream.content_bytes and b"[DONE]" not in stream.content_bytes
    whole = await front.post(chat("write 20", **fields), x_crossdock_lane="batch", **headers)
    assert (await whole.json())["choices"][0]["message"]["content"] == answer_to("write 20")
    assert not cuts and not resumed(*writers)
    assert any(seen.body == chat("write 20", **fields) for w in writers for seen in w.seen)


async def test_an_answer_crosses_from_one_kind_of_engine_to_another_by_its_text(stack, writers):
    other = await stack.engine(Writer, by_ids=False, parses=False)
    rules = policy(writers[0], pool(other, engine="sglang"), interactive={"spill": ["tpu"]})
    front = await stack.router(rules)
    writers[0].cuts = [20]
    text, last = await streamed_text(front, "write 50", max_tokens=40)
    assert text == " ".join(answer_to("write 50").split()[:40])
    assert (last.route.pool, last.usage.completion_tokens) == ("tpu", 40)
    assert resumed(other)[0]["continue_final_message"]


async def test_an_engine_that_ignores_the_ids_repeats_no_text(stack, writers):
    old = await stack.engine(Writer, by_ids=False, parses=False)
    front = await two_pools(stack, writers[0], old)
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
    (used,) = await front.router._totals.read([keys.month_usage(clock.now())])
    assert used["team"][0] == work.prompt_tokens + work.completion_tokens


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


async def test_a_stream_that_turns_out_to_have_reasoning_is_left_to_run(stack):
    gpu = await stack.engine(Writer, token=0.004, by_ids=False)
    front = await stack.router(policy(pool(gpu, engine="sglang", max_concurrency=1)))
    call = asyncio.create_task(streamed_text(front, THOUGHT, lane="batch"))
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


@pytest.mark.parametrize("fields", [{}, {"seed": 1}])
async def test_a_line_may_take_longer_than_the_timeout_while_it_writes(stack, writers, fields):
    front = await stack.router(policy(pool(writers[0], timeout="300ms")))
    _, (result,) = await front.run_job(job_file(["write 400"], **fields))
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


async def test_a_stream_outlives_its_only_engine_being_away(stack):
    engine = await stack.engine(Writer, token=0.004)
    front = await stack.router(policy(engine))
    call = asyncio.create_task(streamed_text(front, THOUGHT + " It is." * 40))
    await until(lambda: engine.tokens_written > 20)
    await engine.stop()
    await until(lambda: not front.router.endpoints.all()[0].healthy)
    await engine.start()
    text, last = await call
    assert (text, last.route.resumes) == ("Yes." + " It is." * 40, 1)


async def test_a_resumed_stream_keeps_flowing_while_it_reasons(stack):
    engine = await stack.engine(Writer, token=0.01)
    front = await stack.router(policy(engine))
    engine.cuts = [5]
    replies = await collect(front.client.stream_generate(THOUGHT, model=MODEL))
    assert "".join(reply.reasoning for reply in replies) == "hmm " * 100
    assert max(len(reply.reasoning) for reply in replies) < 300


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/batch/v1/chat/completions"])
async def test_a_reply_says_that_it_was_resumed(stack, writers, path):
    front = await stack.router(policy(writers[0]))
    writers[0].cuts = [20]
    reply = await front.post(chat("write 40", stream="batch" not in path), path)
    said = reply.headers.get("x-crossdock-resumes") == "1"
    assert said != (b'"crossdock":{"resumes":1}' in reply.content_bytes)


async def two_pools(stack, first, second, first_keys=None, second_keys=None):
    """A call begins on `first`, which is cut and then refuses all work."""
    pools = pool(first, **first_keys or {}), pool(second, **second_keys or {})
    rules = policy(
        *pools, interactive={"spill": ["tpu"]}, batch={"pools": ["gpu"], "backfill": ["tpu"]}
    )
    front = await stack.router(rules)
    first.cuts = [20]

    async def refuses_after_the_cut(request, body):
        return None if first.cuts else await answers(503, {}, {"retry-after": "600"})(request, body)

    first.script = refuses_after_the_cut
    return front


@pytest.mark.parametrize(
    ("root", "revisions", "resumes"),
    [
        (None, (None, None), True),
        ("org/other", (None, None), False),
        (None, ("a", "b"), False),
        (None, ("a", None), False),
        ("gs://a-copy", ("a", "a"), True),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
async def test_an_answer_resumes_only_on_the_same_model(stack, root, revisions, resumes, stream):
    first, second = await stack.engine(Writer), await stack.engine(Writer, root=root)
    second.shouts = not resumes
    keys = [{"revision": revision} if revision else {} for revision in revisions]
    front = await two_pools(stack, first, second, *keys)
    reply = await front.post(
        chat("write 50", stream=stream), x_crossdock_lane="interactive" if stream else "batch"
    )
    assert len(resumed(second)) == resumes
    if stream:
        assert (b"[DONE]" in reply.content_bytes) == resumes
    else:
        text = (await reply.json())["choices"][0]["message"]["content"]
        assert text == (answer_to("write 50") if resumes else answer_to("write 50").upper())


async def test_new_weights_in_a_running_engine_restart_the_answer(stack):
    engine = await stack.engine(Writer)
    front = await stack.router(policy(engine))
    engine.cuts = [20]

    async def updates_after_the_cut(request, body):
        if not engine.cuts:
            engine.version, engine.shouts = "step-2", True

    engine.script = updates_after_the_cut
    _, (result,) = await front.run_job(job_file(["write 50"]))
    assert text_of(result) == answer_to("write 50").upper()


async def test_an_eval_restarts_when_its_engine_is_replaced_unseen(stack, writers):
    engine = writers[0]
    front = await stack.router(policy(engine))
    job = await front.client.submit_job(job_file([LONG] * 8), eval=True)
    await until(lambda: engine.tokens_written > 200)
    await engine.stop()
    engine.shouts = True  # other weights at the same path
    await engine.start()
    await front.client.wait_for_job(job.id)
    texts = {text_of(result) for result in await collect(front.client.results(job.id))}
    assert texts == {answer_to(LONG).upper()}


async def test_a_preempted_eval_resumes_where_it_began(stack, writers):
    front = await stack.router(policy(pool(writers[0], max_concurrency=1)))
    job = await front.client.submit_job(job_file([LONG]), eval=True)
    await until(lambda: writers[0].tokens_written > 40)
    await front.client.generate("hi")
    await front.client.wait_for_job(job.id)
    (result,) = await collect(front.client.results(job.id))
    assert (text_of(result), result["crossdock"]["resumes"]) == (answer_to(LONG), 1)


@pytest.mark.parametrize("dialect", ["llamacpp", "openai"])
async def test_an_engine_that_lists_another_model_gets_no_work(stack, engine, dialect):
    other = await stack.engine(models=["another"])
    front = await stack.router(policy(pool(engine, other, engine=dialect, models=[MODEL])))
    assert {(await front.post(chat("hi"))).status for _ in range(6)} == {200}
    assert not other.seen
    assert (
        f"the pool expects {MODEL}, but the engine lists another" in (await front.cli("pools")).err
    )


async def test_a_hosted_api_may_leave_a_name_off_its_list(stack):
    async def knows_its_names(request, body):
        return None if body["model"] == MODEL else await answers(404, {})(request, body)

    hosted = await stack.engine(models=["another"])
    hosted.script = knows_its_names
    front = await stack.router(policy(pool(hosted, engine="openai", models=[MODEL])))
    assert (await front.post(chat("hi"))).status == 200


async def test_a_servers_default_penalty_turns_resuming_off(stack):
    engine = await stack.engine(Writer)
    engine.defaults = {"presence_penalty": 1.5}
    front = await stack.router(policy(engine))
    await front.run_job(job_file(["write 20"]))
    assert [seen.body for seen in engine.seen] == [chat("write 20")]
    assert "the server sets presence_penalty" in (await front.cli("pools")).err


async def test_pools_says_when_a_flag_would_let_work_resume(stack):
    front = await stack.router(policy(await stack.engine(Writer, scale_out=False)))
    shown = (await front.cli("pools")).err
    assert "gpu: long chat restarts when it is cut; start vLLM with --enable-scale-out" in shown


async def test_reasoning_that_the_probes_missed_is_sent_again_whole_and_remembered(stack):
    engine = await stack.engine(Writer, by_ids=False)
    front = await stack.router(policy(pool(engine, engine="sglang")))
    for _ in range(2):
        _, (result,) = await front.run_job(job_file([THOUGHT]))
        assert (text_of(result), result["crossdock"]["attempts"]) == ("Yes.", 1)
    assert ["stream" in seen.body for seen in engine.seen] == [True, False, False]


async def test_short_work_is_sent_as_the_caller_wrote_it(stack, writers):
    stack.use_timings(short_seconds=DEFAULT_TIMINGS.short_seconds)
    front = await stack.router(policy(pool(writers[0], max_concurrency=4)))
    await front.run_job(job_file(["one two"], max_tokens=20))
    assert [seen.body for seen in writers[0].seen] == [chat("one two", max_tokens=20)]
    await front.run_job(job_file(["one two"] * 60))
    assert "token_ids" in writers[0].seen[1].body and writers[0].seen[-1].body == chat("one two")


async def test_a_long_line_among_short_ones_outlasts_the_pools_timeout(stack, writers):
    stack.use_timings(short_seconds=DEFAULT_TIMINGS.short_seconds)
    front = await stack.router(policy(pool(writers[0], max_concurrency=4, timeout="500ms")))
    _, results = await front.run_job(job_file([*["one two"] * 60, "write 500"]))
    assert text_of(results[-1]) == answer_to("write 500")


async def test_usage_counts_ids_where_a_stream_is_cut_just_before_its_usage(stack, writers):
    async def without_usage(request, body):
        if body.get("stream_interval"):
            return await writers[0].answer(request, body | {"stream_options": None})
        return None

    writers[0].script = without_usage
    front = await stack.router(policy(pool(writers[0])))
    _, last = await streamed_text(front, "write 50", options={"stream_interval": 8})
    assert last.usage.completion_tokens == 51


async def test_streams_resume_while_others_keep_being_cut_on_the_same_endpoint(stack, writers):
    front = await stack.router(policy(pool(writers[0], max_concurrency=64)))
    writers[0].cuts = [2 + number % 17 for number in range(120)]
    answers = await asyncio.gather(*(streamed_text(front, "write 80") for _ in range(40)))
    assert {text for text, _ in answers} == {answer_to("write 80")}


async def test_max_tokens_holds_where_a_chunk_has_several_tokens(stack):
    engine = await stack.engine(Writer, by_ids=False, parses=False)
    front = await stack.router(policy(pool(engine, engine="llamacpp")))
    for cut in range(3, 28, 3):
        engine.cuts = [cut]
        text, last = await streamed_text(front, "港" * 20, max_tokens=30)
        assert (text, last.usage.completion_tokens) == ("港" * 10, 30)
