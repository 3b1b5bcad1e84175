import json
from pathlib import Path

import jsonschema
import pytest

from outside.records import calls_by_route
from support import real_engines
from support.engine import MODEL
from support.stack import job_file, policy, pool, text_of
from support.tool_caller import ToolCaller

pytestmark = [pytest.mark.full, pytest.mark.timeout(900)]

LOOPS = Path(__file__).with_name("agent_loops.py")
SENTENCE = "There are 10 ships."


@pytest.mark.parametrize(
    ("library", "answer", "loops", "next_turns"),
    [("openai-agents", SENTENCE, 4, 2), ("pydantic-ai", 10, 4, 0), ("anthropic", SENTENCE, 2, 0)],
)
async def test_tool_loops_finish_on_a_chat_only_batch_pool(
    stack, engine, run_tool, library, answer, loops, next_turns
):
    cheap = await stack.engine(ToolCaller)
    front = await stack.router(policy(engine, pool(cheap, features=["-responses"])))

    printed = await run_tool("agents", LOOPS, library, front.url, MODEL)

    reports = [json.loads(line) for line in printed.splitlines()]
    assert [report["answer"] for report in reports] == [answer] * (loops + next_turns)
    # The two counts may run in either order.
    used = [(sorted(r["used"][:2]), r["used"][2:]) for r in reports if "next" not in r["loop"]]
    assert used == [(["Bergen", "Cork"], [[4, 6]])] * loops
    ((lane, _, where, outcome), calls), *others = (await calls_by_route(front)).items()
    assert (lane, where, outcome, calls, others) == (
        "batch",
        "tpu",
        "ok",
        3 * loops + next_turns,
        [],
    )
    assert not engine.seen


@pytest.mark.parametrize("framework", ["torch", "jax"])
async def test_an_agent_and_an_extraction_job_run_on_a_worker(stack, run_tool, framework):
    worker = await real_engines.start_engine(
        stack, real_engines.worker_command(framework, "--threads=1")
    )
    front = await stack.router(policy(pool(worker.url, engine="crossdock")))

    script = LOOPS.with_name("worker_agent.py")
    report = json.loads(await run_tool("agents", script, front.url, real_engines.MODEL))
    assert report["used"] == ["Cork"] * 2
    assert report["answers"][0] == report["answers"][1]

    ports = ["Cork", "Bergen", "Lisbon", "Oslo"]
    schema = {"type": "object", "properties": {"port": {"enum": ports}}, "required": ["port"]}
    schema["additionalProperties"] = False
    shape = {"type": "json_schema", "json_schema": {"name": "voyage", "schema": schema}}
    prompts = [f"The ferry sails to {port} at noon. Which port? Answer in JSON." for port in ports]
    fields = {"model": real_engines.MODEL, "max_tokens": 30, "temperature": 0}
    _, results = await front.run_job(job_file(prompts, response_format=shape, **fields))
    answers = [json.loads(text_of(result)) for result in results]
    for answer in answers:
        jsonschema.validate(answer, schema)
    assert [answer["port"] for answer in answers] == ports
