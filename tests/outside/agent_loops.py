"""One task for each agent library, written as its users would. It runs in their environment.

python agent_loops.py LIBRARY ROUTER_URL MODEL prints each loop's answer and the tools that it used.
"""

import asyncio
import json
import sys

LIBRARY, URL, MODEL = sys.argv[1:]
ROLE = "You are a harbour master. Use the tools."
TASK = "How many ships are in Cork and Bergen together?"
used = []


def count_ships(port: str) -> int:
    """Counts the ships in a port."""
    used.append(port)
    return len(port)


def add(a: int, b: int) -> int:
    """Adds two numbers."""
    used.append([a, b])
    return a + b


def report(loop, answer):
    print(json.dumps({"loop": loop, "answer": answer, "used": used}), flush=True)
    used.clear()


async def openai_agents():
    import agents
    import openai

    agents.set_tracing_disabled(True)
    client = openai.AsyncOpenAI(base_url=f"{URL}/batch/v1", api_key="none", max_retries=0)
    model = agents.OpenAIResponsesModel(MODEL, client)
    tools = [agents.function_tool(count_ships), agents.function_tool(add)]
    agent = agents.Agent(name="master", instructions=ROLE, model=model, tools=tools)

    async def streamed(*arguments, **options):
        result = agents.Runner.run_streamed(*arguments, **options)
        async for _ in result.stream_events():
            pass
        return result

    for name, run in (("whole", agents.Runner.run), ("streamed", streamed)):
        report(name, (await run(agent, TASK)).final_output)
        result = await run(agent, TASK, auto_previous_response_id=True)
        report(f"{name}, chained", result.final_output)
        result = await run(agent, "Say it again.", previous_response_id=result.last_response_id)
        report(f"{name}, next turn", result.final_output)


async def pydantic_ai():
    from pydantic import BaseModel
    from pydantic_ai import Agent, NativeOutput
    from pydantic_ai.models.openai import OpenAIResponsesModel
    from pydantic_ai.providers.openai import OpenAIProvider

    class Fleet(BaseModel):
        ships: int

    provider = OpenAIProvider(base_url=f"{URL}/batch/v1", api_key="none")
    model = OpenAIResponsesModel(MODEL, provider=provider)
    for name, output in (("by tool", Fleet), ("by schema", NativeOutput(Fleet))):
        agent = Agent(model, instructions=ROLE, tools=[count_ships, add], output_type=output)
        report(f"whole, {name}", (await agent.run(TASK)).output.ships)
        async with agent.run_stream(TASK) as result:
            report(f"streamed, {name}", (await result.get_output()).ships)


async def anthropic():
    from anthropic import Anthropic, beta_tool

    client = Anthropic(base_url=f"{URL}/batch", api_key="none", max_retries=0)

    def as_text(function):
        tool = beta_tool(function)
        return beta_tool(
            lambda **arguments: str(function(**arguments)),
            name=tool.name,
            description=tool.description,
            input_schema=tool.input_schema,
        )

    for stream in (False, True):
        runner = client.beta.messages.tool_runner(
            model=MODEL,
            max_tokens=100,
            system=ROLE,
            messages=[{"role": "user", "content": TASK}],
            tools=[as_text(count_ships), as_text(add)],
            stream=stream,
        )
        report("streamed" if stream else "whole", runner.until_done().content[0].text)


LOOPS = {"openai-agents": openai_agents, "pydantic-ai": pydantic_ai, "anthropic": anthropic}
asyncio.run(LOOPS[LIBRARY]())
