"""Runs Claude Code or Codex with a home folder of its own, in a network that has only loopback."""

import asyncio
import json
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import uvloop

from crossdock_router.edges.http.exchange import HttpExchange
from support.coding_agents.model import SUBTASK, ScriptedCoder
from support.engine import MODEL
from support.python_tools import python_tool
from support.real_engines import temporary_stack
from support.stack import policy, pool

AGENTS = ("Claude Code", "Codex", "Codex with custom tools")
EDITED = "port: Cork\nships: 10\n"
_LOGS = 7  # together they overflow the model's context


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
    return steps, [[program, "--permission-mode", "acceptEdits", "-p", "Edit."]], environment


def _codex(url, work, packages, model):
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
        *(shell(f"cat log{n}.txt") for n in range(_LOGS)),
        edit("ships: ?", "ships: 10"),
    ]
    (work.parent / ".codex").mkdir()
    (work.parent / ".codex/config.toml").write_text(
        f'model = "{model}"\nmodel_provider = "crossdock"\nsandbox_mode = "workspace-write"\n'
        f'model_providers.crossdock = {{name = "Crossdock", base_url = "{url}/batch/v1"}}\n'
        "analytics.enabled = false\n"
    )
    command = [packages / "codex_cli_bin/bin/codex", "exec", "--skip-git-repo-check"]
    # A full context ends Codex's turn, and Codex compacts at the start of the next.
    return steps, [[*command, "Edit."], [*command, "resume", "--last", "Go on."]], {}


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
        # Codex offers its custom tools and its tool search only to a model that it knows.
        model = "gpt-5.5" if agent.endswith("custom tools") else MODEL
        rules = policy(pool(*engines, features=["-responses"]), aliases={"gpt-5.5": MODEL})
        front = await stack.router(rules)
        script, commands, environment = (
            _codex(front.url, work, packages, model)
            if agent.startswith("Codex")
            else _claude_code(front.url, work, packages)
        )
        steps += script
        for engine in engines if kills_engine else ():
            engine.dies_at = 1 + next(n for n, step in enumerate(steps) if "Cork" in str(step))
        environment |= {"HOME": str(work.parent), "PATH": "/usr/bin:/bin"}
        with mock.patch.object(
            HttpExchange, "respond", autospec=True, side_effect=HttpExchange.respond
        ) as respond:
            said = [await _run(command, work, environment) for command in commands]
        replies = [call.args for call in respond.call_args_list]
        front.router._recorder.fold()
        return {
            "file": (work / "notes.txt").read_text(),
            "said": said[-1],
            "events": events,
            "errors": [body.decode() for _, status, body, *_ in replies if 400 <= status < 500],
            "runs": len((await front.cli("runs", "--json")).json),
        }


async def _run(command, folder, environment):
    child = await asyncio.create_subprocess_exec(
        *command, cwd=folder, env=environment, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE
    )
    try:
        async with asyncio.timeout(90):
            return (await child.communicate())[0].decode().strip()
    finally:
        if child.returncode is None:
            child.kill()


if __name__ == "__main__":
    print(json.dumps(uvloop.run(_session(sys.argv[1], bool(sys.argv[2]), Path(sys.argv[3])))))
