import json
from pathlib import Path

import pytest

from outside.records import calls_by_route
from support.engine import MODEL
from support.stack import policy, pool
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
