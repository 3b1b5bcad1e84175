"""Budgets for the request path. Do not raise one to pass: find what has become slower."""

import pytest

from support.counting import Counts
from support.stack import chat, job_file, keyed, policy, pool
from support.writer import Generation, Writer

TOOLS = [{"type": "function", "function": {"name": "tool"}}]
RULES = [{"name": "long", "when": "prompt_tokens > 300000 && !stream", "lane": "batch"}]
KEY = {"authorization": "Bearer key"}
# A call uses none of these, but they poll, and so do more while a slow machine runs the test.
POLLING = ("/jobs/", "/store/redis.py", "/batcher.py", "/totals.py")


class CallingGeneration(Generation):
    """Its words are the arguments of one tool call, which stream piece by piece."""

    def choice(self, steps, key="delta"):
        choice = super().choice(steps, key)
        call = {"index": 0, "function": {"arguments": choice[key].pop("content", "")}}
        if self.written == 1:
            call |= {"id": "call0", "type": "function"}
            call["function"]["name"] = "tool"
        return choice | {key: {"tool_calls": [call]}}


class ToolUser(Writer):
    def generation(self, body):
        return CallingGeneration(body) if body.get("tools") else super().generation(body)


@pytest.fixture
async def front(stack):
    stack.use_timings(short_seconds=60)  # or a busy machine would make short lines seem long
    engine = await stack.engine(ToolUser, token=0.001)
    tenants = {"team": keyed("key")}
    priced = pool(engine, usd_per_endpoint_hour=6)
    return await stack.router(policy(priced, classify=RULES, tenants=tenants))


async def cost(front, work, idle=()):
    """Bytecodes and JSON operations, with those of recording the requests."""
    fold = front.router._recorder.fold
    fold()
    with Counts(fold, idle) as counts:
        await work
        fold()
    return counts.bytecodes, counts.json_operations


async def calls(front, count, body):
    for _ in range(count):
        assert (await front.post(body, **KEY)).status == 200


async def test_a_plain_call(front):
    await calls(front, 1, chat("hi"))
    bytecodes, json_operations = await cost(front, calls(front, 100, chat("hi")), POLLING)
    assert bytecodes / 100 <= 5150
    assert json_operations / 100 <= 2.1


@pytest.mark.parametrize(
    "fields", [{}, {"stop": ["THE END"]}, {"tools": TOOLS}], ids=["plain", "stop", "tool call"]
)
async def test_a_stream(front, fields):
    """Chunks that arrive together cost less, so a busy machine can only lower these figures."""

    async def cost_of(words):
        body = chat(f"write {words}", stream=True, **fields)
        return await cost(front, calls(front, 1, body), POLLING)

    await cost_of(5)
    (short, short_json), (long, long_json) = await cost_of(20), await cost_of(320)
    assert short <= 16_500
    assert long <= 16_500 + 300 * 230
    assert long_json == short_json <= 14


async def test_a_short_job_line(front):
    client = front.client_for("key")

    async def run(count):
        job = await client.submit_job(job_file(["hi"] * count, max_tokens=8))
        assert (await client.wait_for_job(job.id)).completed == count

    await run(1)
    bytecodes, json_operations = await cost(front, run(1280))
    assert bytecodes / 1280 <= 6600
    assert json_operations / 1280 <= 2.1
