"""Tests with outside programs and a real model. `make test-full` runs them.

PUBLIC_TEST_DATA may name a folder with evals/gsm8k_test.jsonl and batch/*.jsonl. Without it, the
tests use a few rows of their own.
"""

import asyncio
import json
import os
import subprocess
from pathlib import Path

import pytest

from support.python_tools import python_tool
from support.real_engines import NO_CALLS_HOME, start_engine, worker_command

_OWN_QUESTIONS = [
    ("A crane lifts 4 crates an hour. How many does it lift in 3 hours?", "4 * 3 = 12\n#### 12"),
    ("Zoë had 20 ropes and cut 5. How many are whole?", "20 - 5 = 15 ropes.\n#### 15"),
    ("A ferry ticket costs $7. What do two cost?", "They cost 2 * $7 = $14.\n#### 14"),
]


@pytest.fixture
def public_data():
    folder = os.environ.get("PUBLIC_TEST_DATA")
    return Path(folder) if folder else None


@pytest.fixture
def questions(public_data, tmp_path):
    """A JSON Lines file in GSM8K's form."""
    if public_data:
        rows = (public_data / "evals/gsm8k_test.jsonl").read_text().splitlines()[:50]
    else:
        rows = [json.dumps({"question": q, "answer": a}) for q, a in _OWN_QUESTIONS]
    path = tmp_path / "questions.jsonl"
    path.write_text("\n".join(rows) + "\n")
    return path


@pytest.fixture
async def worker(stack):
    return await start_engine(stack, worker_command("torch", "--threads=1"))


@pytest.fixture
def run_tool(tmp_path):
    """Runs Python in a tool's environment, and fails the test if that fails."""

    async def run(tool, *arguments, **environment):
        process = await asyncio.create_subprocess_exec(
            await asyncio.to_thread(python_tool, tool),
            *map(str, arguments),
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            cwd=tmp_path,
            env=os.environ | NO_CALLS_HOME | {"OMP_NUM_THREADS": "1"} | environment,
        )
        try:
            out, err = await process.communicate()
        finally:
            if process.returncode is None:
                process.kill()
        assert process.returncode == 0, (out + err).decode()[-4000:]
        return out.decode()

    return run
