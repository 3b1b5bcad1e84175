"""An openai-agents tool loop for a very small model: python worker_agent.py ROUTER_URL MODEL."""

import asyncio
import json
import sys
from typing import Literal

import agents
import openai
from pydantic import BaseModel

URL, MODEL = sys.argv[1:]
used = []


class Verdict(BaseModel):
    busy: bool


# So small a model would call it for ever.
@agents.function_tool(is_enabled=lambda run, agent: not run.context)
def count_ships(run: agents.RunContextWrapper, port: Literal["Cork", "Bergen"]) -> int:
    """Counts the ships in a port."""
    used.append(port)
    run.context.append(port)
    return len(port)


async def main():
    agents.set_tracing_disabled(True)
    client = openai.AsyncOpenAI(base_url=f"{URL}/batch/v1", api_key="none", max_retries=0)
    settings = agents.ModelSettings(
        tool_choice="required", parallel_tool_calls=False, temperature=0, max_tokens=80
    )
    agent = agents.Agent(
        name="master",
        model=agents.OpenAIResponsesModel(MODEL, client),
        tools=[count_ships],
        output_type=Verdict,
        model_settings=settings,
    )
    whole = await agents.Runner.run(agent, "Is the port of Cork busy?", context=[])
    streamed = agents.Runner.run_streamed(agent, "Is the port of Cork busy?", context=[])
    async for _ in streamed.stream_events():
        pass
    print(
        json.dumps({"used": used, "answers": [run.final_output.busy for run in (whole, streamed)]})
    )


asyncio.run(main())
