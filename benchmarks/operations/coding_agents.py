"""Whether Claude Code and Codex finish a scripted session on a chat-only pool.

The real agent starts a subagent, edits a file, fills its context, compacts and edits again. The
session then runs again with its engine killed in mid-answer. It needs `unshare` and `ip`.

Codex gets its context error inside a stream, so that error is no 4xx. Unless Codex is told its
context window, the script types `/compact` after that error, as a user must.
"""

import argparse
import itertools
import json

import uvloop

from benchmarks.report import print_header, print_row
from support.coding_agents.session import AGENTS, CONTEXT_ERROR, EDITED, run_session


async def measure() -> None:
    print_header("agent", "engine", "file", "compactions", "4xx: context full", "4xx: other")
    for agent, kills_engine in itertools.product(AGENTS, (False, True)):
        session = await run_session(agent, kills_engine)
        others = [error for error in session["errors"] if CONTEXT_ERROR not in error]
        print_row(
            agent,
            "killed" if "killed" in session["events"] else "unbroken",
            "right" if session["file"] == EDITED else "wrong",
            session["events"].count("compacted"),
            len(session["errors"]) - len(others),
            json.dumps(others) if others else 0,
        )


def main(options: argparse.Namespace) -> None:
    uvloop.run(measure())
