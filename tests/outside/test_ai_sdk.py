import asyncio
import fcntl
import json
import os
import shutil
import subprocess

import pytest

from outside.records import calls_by_route
from support.engine import MODEL
from support.python_tools import TOOLS
from support.stack import policy, pool
from support.tool_caller import ToolCaller

pytestmark = [
    pytest.mark.full,
    pytest.mark.timeout(900),
    pytest.mark.skipif(not (shutil.which("node") and shutil.which("npm")), reason="needs Node.js"),
]

PACKAGES = ["ai@7.1.5", "@ai-sdk/openai@4.0.133", "zod@4.6.7"]
SENTENCE = "There are 10 ships."
TWO_TURNS = """
import { createOpenAI } from "@ai-sdk/openai";
import * as ai from "ai";
import { z } from "zod";

const [baseURL, model, method] = process.argv.slice(1);
const answers = [], references = [], used = [];
const openai = createOpenAI({
  baseURL,
  apiKey: "none",
  fetch(url, request) {
    const { input } = JSON.parse(request.body);
    references.push(input.filter((item) => item.type == "item_reference").length);
    return fetch(url, request);
  },
});
const tools = {
  count_ships: ai.tool({
    inputSchema: z.object({ port: z.string() }),
    execute: ({ port }) => (used.push(port), { Cork: 4, Bergen: 6 }[port]),
  }),
  add: ai.tool({
    inputSchema: z.object({ a: z.number(), b: z.number() }),
    execute: ({ a, b }) => (used.push([a, b]), a + b),
  }),
};
const messages = [];
for (const content of ["How many ships are in Cork and Bergen?", "Say that again."]) {
  messages.push({ role: "user", content });
  const result = await ai[method]({
    model: openai(model),
    instructions: "Use the tools.",
    messages,
    tools,
    stopWhen: ai.stepCountIs(5),
    maxRetries: 0,
  });
  answers.push(await result.text);
  messages.push(...(await result.responseMessages));
}
console.log(JSON.stringify({ answers, references, used }));
"""


def install_sdk():
    """Returns a folder whose node_modules has the SDK."""
    folder = TOOLS / "node-ai-sdk"
    folder.mkdir(parents=True, exist_ok=True)
    with (TOOLS / f"{folder.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        complete = folder / "complete"
        if not complete.exists() or complete.read_text().split() != PACKAGES:
            flags = ["--no-package-lock", "--ignore-scripts", "--no-audit", "--no-fund"]
            subprocess.run(["npm", "install", "--prefix", folder, *flags, *PACKAGES], check=True)
            complete.write_text("\n".join(PACKAGES))
    return folder


@pytest.mark.parametrize("method", ["generateText", "streamText"])
async def test_the_ai_sdk_refers_to_stored_items_on_a_chat_only_pool(stack, method):
    folder = await asyncio.to_thread(install_sdk)
    engine = await stack.engine(ToolCaller)
    front = await stack.router(policy(pool(engine, features=["-responses"])))

    node = await asyncio.to_thread(
        subprocess.run,
        ["node", "--input-type=module", "-e", TWO_TURNS, f"{front.url}/batch/v1", MODEL, method],
        cwd=folder,
        env={"PATH": os.environ["PATH"]},
        capture_output=True,
        text=True,
        timeout=120,
    )

    assert node.returncode == 0, node.stderr[-4000:]
    report = json.loads(node.stdout)
    assert report["answers"] == [SENTENCE] * 2
    assert report["used"] == ["Cork", "Bergen", [4, 6]]
    # The SDK repeats tool calls in full, and refers to each earlier text by its id.
    assert report["references"] == [0, 0, 1, 2]
    calls = await calls_by_route(front)
    assert [(lane, outcome, n) for (lane, *_, outcome), n in calls.items()] == [("batch", "ok", 4)]
