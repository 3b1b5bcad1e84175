"""llama.cpp's server and transformers serve, both real, behind the router."""

import json

import pytest

from support.real_engines import MODEL, llama_command, start_engine, transformers_command
from support.stack import collect, job_file, policy, pool
from support.waiting import until

pytestmark = [pytest.mark.full, pytest.mark.timeout(1800)]

QUESTION = "Name a large port in Europe."
CHAT = {"model": MODEL, "messages": [{"role": "user", "content": QUESTION}], "temperature": 0}
SCORING = {"model": MODEL, "prompt": [[504, 3426]], "echo": True, "logprobs": 1, "max_tokens": 1}


async def start_pool(stack, dialect):
    command = (
        await llama_command("--threads", "1", "--parallel", "2", "--ctx-size", "4096")
        if dialect == "llamacpp"
        else transformers_command()
    )
    engine = await start_engine(stack, command, OMP_NUM_THREADS="1")
    return pool(engine, engine=dialect, max_concurrency=2)


@pytest.mark.parametrize("dialect", ["llamacpp", "transformers"])
async def test_it_answers_as_our_worker_does_on_every_route(stack, worker, dialect):
    theirs = await start_pool(stack, dialect)
    front = await stack.router(policy(theirs, pool(worker, engine="crossdock")))
    # Not strict: these engines leave out fields that OpenAI's schema requires.
    sdk = front.openai.with_options(_extra_kwargs={"_strict_response_validation": False})
    ours = await sdk.chat.completions.create(**CHAT, max_tokens=12, service_tier="flex")
    text, usage = ours.choices[0].message.content, ours.usage

    whole = await sdk.chat.completions.create(**CHAT, max_tokens=12)
    assert whole.choices[0].message.content == text
    stream = await front.post(CHAT | {"max_tokens": 12, "stream": True})
    assert stream.content_bytes.endswith(b"data: [DONE]\n\n")
    assert b'"usage"' not in stream.content_bytes
    pieces = await collect(
        front.client.stream_generate(QUESTION, model=MODEL, max_tokens=12, temperature=0)
    )
    assert "".join(piece.text for piece in pieces) == text
    assert pieces[-1].route.pool == "gpu"
    assert pieces[-1].usage.prompt_tokens == usage.prompt_tokens
    assert pieces[-1].usage.completion_tokens == usage.completion_tokens

    asked = {"model": MODEL, "input": QUESTION, "max_output_tokens": 12, "temperature": 0}
    assert (await sdk.responses.create(**asked)).output_text == text
    events = await collect(await sdk.responses.create(**asked, stream=True))
    assert (events[0].type, events[-1].response.output_text) == ("response.created", text)

    raw = {"prompt": "The sea is", "model": MODEL, "max_tokens": 4, "temperature": 0}
    replies = [await front.client.generate(**raw, lane=lane) for lane in ("interactive", "batch")]
    assert replies[0].text == replies[1].text


@pytest.mark.parametrize("dialect", ["llamacpp", "transformers"])
async def test_its_limits_are_errors_and_a_hang_up_frees_its_slots(stack, dialect):
    front = await stack.router(policy(await start_pool(stack, dialect)))
    refusal = await front.post(SCORING, "/v1/completions")
    assert "prompt_logprobs" in (await refusal.json())["error"]["message"]

    prompts = [QUESTION, "a b " * 5000, QUESTION]
    _, results = await front.run_job(job_file(prompts, model=MODEL, max_tokens=4))
    assert [result["response"]["status_code"] for result in results] == [200, 400, 200]
    assert "10031 tokens" in results[1]["error"]["message"]

    endless = CHAT | {"max_tokens": 1900, "stream": True, "logit_bias": {"2": -100}}
    for _ in range(3):  # more than it has slots
        async with stack.session.post(f"{front.url}/v1/chat/completions", json=endless) as reply:
            assert json.loads((await reply.content.readline())[6:])["choices"]

    async def idle():
        (found,) = await front.client.list_pools()
        shown = found.endpoints[0]
        measured = shown.HasField("engine_running") or dialect == "transformers"
        return measured and not (found.running or shown.engine_running or shown.engine_waiting)

    await until(idle, 20)
    assert (await front.post(CHAT | {"max_tokens": 2})).status == 200


async def test_parity_accepts_llama_cpp_with_the_same_weights(stack, worker):
    theirs = await start_pool(stack, "llamacpp")
    front = await stack.router(policy(pool(worker, engine="crossdock"), theirs))
    found = (await front.cli("parity", "gpu", "tpu", "--json")).json
    assert found["identical"] + found["near_ties"] == found["prompts"]
    assert found["max_drift"] > 0
