import asyncio
import json
import subprocess

import grpc
import pytest
from aiohttp import web
from grpc_health.v1 import health_pb2, health_pb2_grpc

from crossdock import LANE_BATCH, LANE_INTERACTIVE, CrossdockError
from crossdock.v1 import jobs_pb2, jobs_pb2_grpc
from support.engine import EVENTS, MODEL, answers, chunk, event, sends
from support.stack import collect, job_file, policy
from support.tools import tool
from support.waiting import until


async def test_a_reply_names_its_lane_pool_and_rule(front):
    reply = await front.client.generate("one two three", model=MODEL, max_tokens=2)
    assert (reply.text, reply.finish_reason) == ("one two", "length")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (3, 2)
    route = reply.route
    assert (route.lane, route.pool, route.rule) == (LANE_INTERACTIVE, "gpu", "default")
    assert (route.device, route.engine) == ("cpu", "vllm")
    for hint, rule in (
        ({"lane": "batch"}, "hint"),
        ({"eval": True}, "signal:eval"),
        ({"deadline": 1800}, "signal:deadline"),
    ):
        route = (await front.client.generate(prompt="hi", **hint)).route
        assert (route.lane, route.pool, route.rule) == (LANE_BATCH, "tpu", rule)
    assert (await front.client.generate("hi", timeout=3600)).route.lane == LANE_INTERACTIVE


async def test_an_unset_number_differs_from_zero(front, engine):
    await front.client.generate("hi", model=MODEL)
    await front.client.generate("hi", temperature=0, seed=0, stop="\n", options={"min_tokens": 5})
    unset, zero = (seen.body for seen in engine.seen)
    assert not {"temperature", "seed", "max_tokens", "stop"} & unset.keys()
    assert (zero["temperature"], zero["seed"], zero["stop"]) == (0, 0, ["\n"])
    assert repr(zero["min_tokens"]) == "5"


async def test_tools_and_logprobs_are_translated_both_ways(front, engine):
    call = {"id": "c1", "function": {"name": "add", "arguments": '{"a": 1}'}}
    top = [{"token": "y", "logprob": -2.0}]
    choice = {
        "message": {"content": None, "tool_calls": [call]},
        "finish_reason": "tool_calls",
        "logprobs": {"content": [{"token": "x", "logprob": -0.5, "top_logprobs": top}]},
    }
    engine.script = answers(200, {"choices": [choice]})
    tools = [{"name": "add", "parameters": {"type": "object", "maxProperties": 2}}]
    reply = await front.client.generate("hi", tools=tools, tool_choice="add", logprobs=1)
    assert [(c.id, c.name, c.arguments) for c in reply.tool_calls] == [("c1", "add", '{"a": 1}')]
    assert (reply.logprobs[0].logprob, reply.logprobs[0].top[0].token) == (-0.5, "y")
    sent = engine.seen[0].body
    assert sent["tools"][0]["function"]["parameters"] == {"type": "object", "maxProperties": 2}
    assert (sent["tool_choice"]["function"], sent["top_logprobs"]) == ({"name": "add"}, 1)


async def test_a_stream_starts_with_its_route_and_ends_with_its_usage(front, engine):
    engine.token = 0.02
    replies = await collect(front.client.stream_generate("a b c d"))
    assert len(replies) > 2
    assert "".join(reply.text for reply in replies) == "a b c d"
    assert replies[0].route.pool == replies[-1].route.pool == "gpu"
    assert [reply.finish_reason for reply in replies if reply.finish_reason] == ["stop"]
    assert replies[-1].usage.completion_tokens == 4


async def test_tokens_are_estimated_when_an_engine_reports_none(front, engine):
    engine.script = sends(event(chunk("a")), event(chunk("b", "stop")))
    last = (await collect(front.client.stream_generate("x" * 400)))[-1]
    assert last.usage.completion_tokens == 2
    assert 100 <= last.usage.prompt_tokens <= 110


async def test_embed_keeps_the_inputs_order(front):
    reply = await front.client.embed(["abc", "z"], model=MODEL)
    assert [list(embedding.values) for embedding in reply.embeddings] == [[3, 0.5], [1, 0.5]]
    assert (reply.usage.prompt_tokens, reply.route.pool) == (2, "gpu")


async def test_a_deadline_reaches_the_engine(front, engine):
    with pytest.raises(CrossdockError) as error:
        await front.client.generate("hold", timeout=0.5)
    assert error.value.status is grpc.StatusCode.DEADLINE_EXCEEDED
    await until(lambda: engine.aborted == 1)


@pytest.mark.parametrize(
    ("asked", "status", "cause"),
    [
        ({"messages": "hi", "model": "gpt-9"}, "NOT_FOUND", MODEL),
        ({"messages": "reject"}, "INVALID_ARGUMENT", "too long"),
        ({}, "INVALID_ARGUMENT", "`messages` or `prompt`"),
        ({"messages": "hi", "temperature": float("nan")}, "INVALID_ARGUMENT", "finite"),
        ({"messages": "hi", "deadline": -1}, "INVALID_ARGUMENT", "more than zero"),
        ({"messages": "hi", "labels": {"k": "v" * 600}}, "INVALID_ARGUMENT", "too long"),
    ],
)
async def test_a_bad_call_gets_its_status_and_cause(front, asked, status, cause):
    for call in (front.client.generate(**asked), collect(front.client.stream_generate(**asked))):
        with pytest.raises(CrossdockError, match=cause) as error:
            await call
        assert error.value.status.name == status


async def test_a_long_error_in_another_script_still_reaches_the_client(front, engine):
    engine.script = answers(400, {"error": {"message": "長" * 5000}})
    with pytest.raises(CrossdockError, match="長長長") as error:
        await front.client.generate("hi")
    assert error.value.status is grpc.StatusCode.INVALID_ARGUMENT


async def test_an_upload_that_is_cut_off_makes_no_job(front):
    async with grpc.aio.insecure_channel(front.grpc) as channel:
        for _ in range(10):
            call = jobs_pb2_grpc.JobsStub(channel).SubmitJob()
            await call.write(jobs_pb2.SubmitJobRequest(chunk=job_file(["half of it"])))
            await front.client.list_pools()
            call.cancel()
    whole, _ = await front.run_job(job_file(["whole"]))
    assert [job.id for job in await collect(front.client.list_jobs())] == [whole.id]


async def test_a_caller_who_stops_reading_loses_its_slot_and_is_told(stack, engine):
    async def floods(request, body):
        response = web.StreamResponse(headers=EVENTS)
        await response.prepare(request)
        while True:
            await response.write(event(chunk("x" * 60_000)))
            await asyncio.sleep(0)

    stack.use_timings(slow_client=0.5)
    front = await stack.router(policy(engine))
    engine.script = floods
    stream = front.client.stream_generate("hi", model=MODEL)
    assert (await anext(stream)).text
    await until(lambda: engine.running == 0)
    assert await front.running() == 0
    with pytest.raises(CrossdockError, match="stopped reading"):
        await collect(stream)


async def test_health_follows_readiness(front):
    async with grpc.aio.insecure_channel(front.grpc) as channel:
        reply = await health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    assert reply.status == health_pb2.HealthCheckResponse.SERVING


async def test_grpcurl_calls_the_gateway_by_reflection_alone(front):
    request = {"messages": [{"role": "user", "content": "hi there"}], "deadline": "1800s"}
    command = [await tool("grpcurl"), "-plaintext", "-d", json.dumps(request), front.grpc]
    command.append("crossdock.v1.Inference/Generate")
    reply = json.loads(await asyncio.to_thread(subprocess.check_output, command))
    assert (reply["text"], reply["route"]["lane"]) == ("hi there", "LANE_BATCH")
