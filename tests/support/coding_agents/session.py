"""Runs Claude Code or Codex with a home folder of its own, in a network that has only loopback."""

import asyncio
import contextlib
import itertools
import json
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import uvloop

from crossdock_router.edges.http.exchange import HttpExchange
from support.coding_agents.model import CONTEXT, SUBTASK, ScriptedCoder
from support.engine import MODEL
from support.python_tools import python_tool
from support.real_engines import temporary_stack
from support.stack import policy, pool

AGENTS = ("Claude Code", "Codex", "Codex with custom tools", "Codex with a context window")
EDITED = "port: Cork\nships: 10\n"
CONTEXT_ERROR = "prompt is too long: "
_LOGS = 7  # together they overflow the model's context
_CODEX_READS = 17


async def run_session(agent, kills_engine):
    """Returns the file as the agent left it, what the engines saw, and the router's 4xx replies."""
    python = Path(await asyncio.to_thread(python_tool, "coding-agents"))
    child = await asyncio.create_subprocess_exec(
        *("unshare", "--map-root-user", "--net", sys.executable, "-m", __name__),
        *(agent, "kill" * kills_engine, next(python.parents[1].glob("lib/*/site-packages"))),
        cwd=Path(__file__).parents[2],
        stdout=subprocess.PIPE,
    )
    printed, _ = await child.communicate()
    assert child.returncode == 0, printed.decode()
    return json.loads(printed.splitlines()[-1])


def _claude_code(url, work, packages):
    def edit(old, new):
        return "Edit", {"file_path": f"{work}/notes.txt", "old_string": old, "new_string": new}

    subagent = {"description": "Harbour", "prompt": SUBTASK, "run_in_background": False}
    read = ("Read", {"file_path": f"{work}/notes.txt"})
    steps = [
        ("ToolSearch", {"query": "select:CronList"}),
        ("CronList", {}),
        ("Agent", subagent | {"subagent_type": "general-purpose"}),
        read,
        edit("port: ?", "port: Cork"),
        *(("Read", {"file_path": f"{work}/log{n}.txt"}) for n in range(_LOGS)),
        read,
        edit("ships: ?", "ships: 10"),
    ]
    program = packages / "claude_agent_sdk/_bundled/claude"
    environment = {"ANTHROPIC_BASE_URL": f"{url}/batch", "ANTHROPIC_AUTH_TOKEN": "none"}
    environment |= {"ANTHROPIC_MODEL": MODEL, "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1"}
    command = [program, "--permission-mode", "acceptEdits", "-p", "Edit."]
    return steps, _one_turn(command, work, environment)


def _codex(url, work, packages, agent):
    # Codex offers its custom tools and its tool search only to a model that it knows.
    model = "gpt-5.5" if agent.endswith("custom tools") else MODEL
    knows_window = agent.endswith("context window")

    def shell(command):
        return "exec_command", {"cmd": command}

    def edit(old, new):
        if model == MODEL:
            return shell(f"sed -i 's/{old}/{new}/' notes.txt")
        patch = f"*** Begin Patch\n*** Update File: notes.txt\n@@\n-{old}\n+{new}\n*** End Patch\n"
        return "apply_patch", {"input": patch}

    def spawned(text):
        return {"targets": re.findall(r"agent_id\W+([0-9a-f-]{36})", text)[:1]}

    steps = [
        *([] if model == MODEL else [("tool_search", {"query": "spawn and wait for an agent"})]),
        ("multi_agent_v1__spawn_agent", {"message": SUBTASK}),
        ("multi_agent_v1__wait_agent", spawned),
        edit("port: ?", "port: Cork"),
        # Codex cuts a tool's output to 10 kB for a model that it does not know.
        *(shell(f"head -c 9000 log{n % _LOGS}.txt") for n in range(_CODEX_READS)),
        edit("ships: ?", "ships: 10"),
    ]
    (work.parent / ".codex").mkdir()
    (work.parent / ".codex/config.toml").write_text(
        f'model = "{model}"\nmodel_provider = "crossdock"\nsandbox_mode = "workspace-write"\n'
        f'model_providers.crossdock = {{name = "Crossdock", base_url = "{url}/batch/v1"}}\n'
        "analytics.enabled = false\n" + f"model_context_window = {CONTEXT}\n" * knows_window
    )
    program = packages / "codex_cli_bin/bin/codex"
    if knows_window:
        return steps, _one_turn([program, "exec", "--skip-git-repo-check", "Edit."], work, {})
    return steps, _interactive_codex(program, work)


async def _session(agent, kills_engine, packages):
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    async with temporary_stack() as stack:
        work = stack.folder / "home/work"
        work.mkdir(parents=True)
        (work / "notes.txt").write_text("port: ?\nships: ?\n")
        for n in range(_LOGS):
            (work / f"log{n}.txt").write_text(
                f"Ship {n} lay at anchor for the whole night.\n" * 450
            )
        steps, events = [], []
        engines = [await stack.engine(ScriptedCoder, steps=steps, events=events) for _ in range(2)]
        rules = policy(pool(*engines, features=["-responses"]), aliases={"gpt-5.5": MODEL})
        front = await stack.router(rules)
        script, conversation = (
            _codex(front.url, work, packages, agent)
            if agent.startswith("Codex")
            else _claude_code(front.url, work, packages)
        )
        steps += script
        for engine in engines if kills_engine else ():
            engine.dies_at = 1 + next(n for n, step in enumerate(steps) if "Cork" in str(step))
        with mock.patch.object(
            HttpExchange, "respond", autospec=True, side_effect=HttpExchange.respond
        ) as respond:
            said = await conversation
        replies = [call.args for call in respond.call_args_list]
        front.router._recorder.fold()
        return {
            "file": (work / "notes.txt").read_text(),
            "said": said,
            "events": events,
            "errors": [body.decode() for _, status, body, *_ in replies if 400 <= status < 500],
            "runs": len((await front.cli("runs", "--json")).json),
        }


@contextlib.asynccontextmanager
async def _running(command, work, environment):
    child = await asyncio.create_subprocess_exec(
        *command,
        cwd=work,
        env=environment | {"HOME": str(work.parent), "PATH": "/usr/bin:/bin"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        limit=2**22,
    )
    try:
        async with asyncio.timeout(180):
            yield child
    finally:
        if child.returncode is None:
            child.kill()
        await child.wait()


async def _one_turn(command, work, environment):
    async with _running(command, work, environment) as child:
        child.stdin.close()
        return (await child.communicate())[0].decode().strip()


async def _interactive_codex(program, work):
    """Returns Codex's last message after a user types a task, then `/compact`, then "Go on."

    Codex assumes a context far larger than the model's, so the router's context error ends its
    turn. It does not then compact by itself: it takes the tokens of all its calls so far from the
    size that it assumes, and treats the remainder as the size of the conversation.
    """
    async with _running([program, "app-server"], work, {}) as child:
        ids = itertools.count()

        def send(**message):
            child.stdin.write(json.dumps(message).encode() + b"\n")

        async def receive():
            return json.loads(await child.stdout.readline())

        async def call(method, **params):
            send(id=(call_id := next(ids)), method=method, params=params)
            while (reply := await receive()).get("id") != call_id:
                pass
            assert "result" in reply, reply
            return reply["result"]

        async def turn(thread, text):
            if text == "/compact":
                await call("thread/compact/start", threadId=thread)
            else:
                await call("turn/start", threadId=thread, input=[{"type": "text", "text": text}])
            said = None
            while True:
                match await receive():
                    case {"params": {"threadId": other}} if other != thread:
                        pass  # The subagent reports on the same stream.
                    case {"params": {"item": {"type": "agentMessage", "text": words}}}:
                        said = words
                    case {"method": "turn/completed", "params": {"turn": ended}}:
                        return said, ended.get("error")

        await call("initialize", clientInfo={"name": "crossdock_tests", "version": "1"})
        send(method="initialized")
        thread = (await call("thread/start", cwd=str(work)))["thread"]["id"]
        _, error = await turn(thread, "Edit.")
        assert error and error["codexErrorInfo"] == "contextWindowExceeded", error
        _, error = await turn(thread, "/compact")
        assert not error, error
        said, error = await turn(thread, "Go on.")
        return error or said


if __name__ == "__main__":
    print(json.dumps(uvloop.run(_session(sys.argv[1], bool(sys.argv[2]), Path(sys.argv[3])))))
