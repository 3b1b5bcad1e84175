"""The router in front of fakes that behave as vLLM and SGLang do."""

import asyncio
from dataclasses import replace

import openai
import pytest
from aiohttp import web

from crossdock_backends import probe
from crossdock_backends.client import Origin
from crossdock_backends.dialects import DIALECTS
from support.engine import MODEL, Engine, chunk, event, sends
from support.stack import chat, job_file, policy, pool
from support.vendor_engines import Sglang, Vllm
from support.waiting import until

ORDER = {Vllm: "low_first", Sglang: "high_first"}
both = pytest.mark.parametrize("vendor", ORDER)


@pytest.fixture(autouse=True)
def quick_probes(stack):
    stack.use_timings(health_interval=0.01, inventory_interval=0)


async def router_for(stack, engine, /, **settings):
    """The policy names no engine, so the dialect comes from what the engine calls itself."""
    return await stack.router(policy({"accelerator": "gpu", "endpoints": [engine.url]} | settings))


async def endpoint_where(front, condition):
    async def found():
        (endpoint,) = (await front.client.list_pools())[0].endpoints
        return condition(endpoint) and endpoint

    return await until(found)


@both
async def test_an_engine_with_default_flags_serves_both_lanes_and_is_counted(stack, vendor):
    engine = await stack.engine(vendor, metrics=False)
    front = await router_for(stack, engine)
    assert [model.id async for model in front.openai.models.list()] == [MODEL]

    stream = await front.openai.chat.completions.create(**chat("one two three", stream=True))
    chunks = [piece async for piece in stream]
    assert "".join(piece.choices[0].delta.content or "" for piece in chunks) == "one two three"
    assert engine.seen[0].body["stream_options"] == {"include_usage": True}
    assert not any(piece.usage for piece in chunks)

    scoring = {"model": MODEL, "prompt": [[1, 2]], "echo": True, "logprobs": 1, "max_tokens": 1}
    assert (await front.post(scoring, "/v1/completions")).status == 200
    job, _ = await front.run_job(job_file(["a b"], stream_options={"include_usage": True}))
    assert (job.completed, job.usage.completion_tokens) == (1, 2)
    assert not any("priority" in seen.body for seen in engine.seen)


@both
async def test_chat_overtakes_lines_in_the_engines_queue_and_its_gauges_are_read(stack, vendor):
    engine = await stack.engine(vendor, priority_scheduling=True)
    front = await router_for(stack, engine, priority=ORDER[vendor])
    engine.started.clear()
    job = await front.client.submit_job(job_file(["hold"] * 3))
    await until(lambda: engine.running == 3)
    call = asyncio.create_task(front.post(chat("urgent")))

    shown = await endpoint_where(front, lambda endpoint: endpoint.engine_waiting == 3)
    assert (shown.engine_running, shown.engine_kv_usage) == (1, 0.5)
    engine.release.set()
    assert (await call).status == 200
    await front.client.wait_for_job(job.id)
    assert engine.started == ["hold", "urgent", "hold", "hold"]


@both
async def test_errors_and_aborts_reach_the_caller_as_failures(stack, vendor):
    front = await router_for(stack, await stack.engine(vendor))
    with pytest.raises(openai.BadRequestError, match="the prompt is too long"):
        await front.openai.chat.completions.create(**chat("reject", stream=True))
    for ending, cause in {"fail": "the device failed", "abort": "gave up"}.items():
        stream = await front.openai.chat.completions.create(
            **chat(ending, stream=True), extra_headers={"x-crossdock-resume": "false"}
        )
        assert (await anext(stream)).choices[0].delta.content == ending
        with pytest.raises(openai.APIError, match=cause):
            await anext(stream)
        with pytest.raises(openai.InternalServerError, match=cause):
            await front.openai.chat.completions.create(**chat(ending))


@both
async def test_a_hang_up_frees_the_engine_and_a_dead_engine_is_left_out(stack, vendor):
    engine = await stack.engine(vendor)
    front = await router_for(stack, engine)
    call = asyncio.create_task(front.post(chat("hold", stream=True)))
    await until(lambda: engine.active)
    call.cancel()
    await until(lambda: engine.aborted == 1 and not engine.active)

    engine.dead = True
    assert "503" in (await endpoint_where(front, lambda it: not it.healthy)).problem
    assert (await front.post(chat("hi"))).status == 503


async def test_a_long_step_in_sglang_is_waited_out_but_a_frozen_server_is_not(stack):
    stack.use_timings(health_timeout=0.2)
    engine = await stack.engine(Sglang)
    front = await router_for(stack, engine, engine="sglang")
    call = asyncio.create_task(front.post(chat("hold")))
    await until(lambda: engine.active)
    engine.stepping.clear()
    enough = engine.model_lists + 8  # longer than the router bears with a silent engine
    await until(lambda: engine.model_lists >= enough, 10)
    assert not call.done()

    engine.awake.clear()
    assert (await call).status == 502


async def test_a_stuck_sglang_is_out_though_its_health_route_passes(stack, monkeypatch):
    monkeypatch.setitem(DIALECTS, "sglang", replace(DIALECTS["sglang"], slow_health_seconds=0.2))
    engine = await stack.engine(Sglang)
    front = await router_for(stack, engine, engine="sglang")
    engine.stepping.clear()
    assert "No answer" in (await endpoint_where(front, lambda it: not it.healthy)).problem


@pytest.mark.parametrize("dialect", ["llamacpp", "transformers"])
async def test_echo_never_goes_to_an_engine_that_ignores_it(stack, engine, dialect):
    front = await stack.router(policy(pool(engine, engine=dialect)))
    response = await front.post({"model": MODEL, "prompt": "a", "echo": True}, "/v1/completions")
    assert "echo" in (await response.json())["error"]["message"]
    assert not engine.seen


@pytest.mark.parametrize(
    ("path", "body", "opening"),
    [
        ("/v1/chat/completions", chat("hi"), chunk() | {"choices": [{"delta": {"role": "a"}}]}),
        ("/v1/responses", {"model": MODEL, "input": "hi"}, {"type": "response.created"}),
    ],
)
async def test_an_event_sent_before_the_prompt_is_read_is_no_first_token(
    stack, engine, tpu, path, body, opening
):
    async def opens_and_dies(request, body):
        engine.script = tpu.script = None
        return await sends(event(opening), then_die=True)(request, body)

    front = await stack.router(policy(pool(engine, tpu)))
    engine.script = tpu.script = opens_and_dies
    response = await front.post(body | {"stream": True}, path)
    assert b'"hi"' in response.content_bytes
    assert (len(engine.seen), len(tpu.seen)) == (1, 1)


VLLM_CACHE = (
    'vllm:cache_config_info{{_block_size_resolved="True",block_size="128",engine="0",{}'
    'mamba_block_size="512",num_gpu_blocks="17",num_gpu_blocks_override="None"}} 1.0'
)
SGLANG_CACHE = 'sglang:max_total_num_tokens{model_name="a 7",tp_rank="%d"} 1.048576e+06\n'


@pytest.mark.parametrize(
    ("dialect", "lines", "tokens"),
    [
        ("vllm", VLLM_CACHE.format(""), 128 * 17),
        ("vllm", VLLM_CACHE.format('kv_cache_size_tokens="None",'), 128 * 17),
        ("vllm", VLLM_CACHE.format('kv_cache_size_tokens="1500",'), 1500),
        ("vllm", VLLM_CACHE.format("").replace('"17"', '"None"'), None),
        ("sglang", SGLANG_CACHE % 0 + SGLANG_CACHE % 1, 2**20),
        ("sglang", "sglang:max_total_num_tokens 1e999", None),
    ],
)
async def test_the_size_of_the_cache_is_read_from_the_metrics(stack, dialect, lines, tokens):
    class Measured(Engine):
        def add_routes(self, app):
            async def metrics(request):
                return web.Response(text=f"# TYPE up gauge\nup 1\n{lines}\n")

            super().add_routes(app)
            app.router.add_get("/metrics", metrics)

    origin = Origin((await stack.engine(Measured)).url)
    stack.cleanup.callback(origin.close)
    assert (await probe.read_gauges(origin, DIALECTS[dialect])).get("cache_tokens") == tokens
