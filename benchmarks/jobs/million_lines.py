"""A job of 100,000 lines and then one of 1,000,000, from `batch submit` to the last result.

Each size gets a new router and Redis. The engine costs almost nothing, so the time is the router's.
Chat runs beside each upload and check, through the command line and through /v1/files.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import sys
import time
from pathlib import Path

import uvloop
from redis import asyncio as aioredis

from benchmarks.gateway.echo_engine import MODEL, EchoEngine
from benchmarks.processes import cpu_seconds
from support.real_engines import temporary_stack
from support.stack import Front, Stack, policy, pool
from support.steady_chat import Calls, over_http, steady_chat

MB = 1e6
RATE = 100
FILLER = " Say whether this review of a harbour hotel is kind or unkind, and why." * 3
UPLOAD = """
import openai, sys
client = openai.OpenAI(base_url=sys.argv[1], api_key="none")
file = client.files.create(file=open(sys.argv[2], "rb"), purpose="batch")
print(client.batches.create(
    input_file_id=file.id, endpoint="/v1/chat/completions", completion_window="24h").id)
"""


def write_job(path: Path, lines: int) -> None:
    with path.open("w") as file:
        for number in range(lines):
            messages = [{"role": "user", "content": f"ticket-{number}{FILLER}"}]
            line = {"custom_id": f"id-{number}", "method": "POST", "url": "/v1/chat/completions"}
            file.write(json.dumps(line | {"body": {"model": MODEL, "messages": messages}}) + "\n")


def check_results(path: Path, lines: int) -> None:
    with path.open() as file:
        for number, text in zip(range(lines), file, strict=True):
            assert f'"id-{number}"' in text and f'"ticket-{number} ' in text, text


def peak_bytes(pid: int) -> int:
    """The kernel's own high-water mark of resident memory."""
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024


async def watch_children(pid: int, peaks: list[int]) -> None:
    """A large file is checked in a child process."""
    while True:
        await asyncio.sleep(0.5)
        with contextlib.suppress(OSError, IndexError):
            for task in Path(f"/proc/{pid}/task").iterdir():
                peaks += map(peak_bytes, map(int, (task / "children").read_text().split()))


async def upload_like_openai(front: Front, path: Path) -> None:
    child = await asyncio.create_subprocess_exec(
        sys.executable, "-c", UPLOAD, f"{front.url}/v1", path, stdout=asyncio.subprocess.PIPE
    )
    job_id = (await child.communicate())[0].decode().strip()
    while (await front.client.get_job(job_id)).status == "validating":
        await asyncio.sleep(0.1)
    assert (await front.client.cancel_job(job_id)).total


async def measure(stack: Stack, lines: int) -> float:
    source, output = stack.folder / "job.jsonl", stack.folder / "results.jsonl"
    write_job(source, lines)
    echo, redis = EchoEngine(), await stack.redis("--appendonly", "yes")
    await echo.start()
    stack.cleanup.callback(echo.stop)
    gpu = await stack.engine_process("--prefill", 0.02)
    rules = policy(pool(gpu.url), pool(echo.url, max_concurrency=256))
    front = await stack.router_process(rules, redis=redis)
    pid, children = front.process.process.pid, [0]
    stack.cleanup.callback(asyncio.create_task(watch_children(pid, children)).cancel)

    def chat() -> contextlib.AbstractAsyncContextManager[Calls]:
        return steady_chat(lambda: over_http(stack.session, front), RATE)

    async with chat() as idle:
        await asyncio.sleep(max(3, lines / 100_000))
    marks = [time.monotonic()]
    async with chat() as beside_grpc:
        job_id = (await front.cli("batch", "submit", source)).out.strip()
    marks.append(time.monotonic())
    assert (await front.client.wait_for_job(job_id)).completed == lines
    marks.append(time.monotonic())
    await front.cli("batch", "results", job_id, "--output", output)
    marks.append(time.monotonic())
    check_results(output, lines)
    submit, run, read = (later - earlier for earlier, later in itertools.pairwise(marks))
    await front.admin("DrainPool", pool="tpu", drain=True)
    async with chat() as beside_http:
        await upload_like_openai(front, source)
    async with aioredis.from_url(redis.url) as client:
        used = (await client.info("memory"))["used_memory_peak"]

    total = marks[-1] - marks[0]
    sizes = f"{source.stat().st_size / MB:.0f} MB in, {output.stat().st_size / MB:.0f} MB out"
    print(f"{lines:,} lines ({sizes}): {total:.1f} s")
    print(f"  submit {submit:.1f} s, run {run:.1f} s ({lines / run:,.0f}/s), results {read:.1f} s")
    print(f"  router {peak_bytes(pid) / MB:.0f} MB, and {max(children) / MB:.0f} MB for the check")
    print(f"  Redis {used / MB:.1f} MB used, {peak_bytes(redis.process.pid) / MB:.0f} MB resident")
    print(f"  router CPU {cpu_seconds(pid):.0f} s")
    for name, calls in (("idle", idle), ("gRPC upload", beside_grpc), ("HTTP upload", beside_http)):
        p99 = calls.milliseconds(0.99)
        print(f"  chat, {name}: {calls}, p99 {p99:.1f} ms ({p99 - idle.milliseconds(0.99):+.1f})")
    return total


async def compare(lines: int) -> None:
    seconds = []
    for size in (lines // 10, lines):
        async with temporary_stack() as stack:
            seconds.append(await measure(stack, size))
    print(f"ten times the lines take {seconds[1] / seconds[0]:.1f} times as long")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--lines", type=int, default=1_000_000)


def main(options: argparse.Namespace) -> None:
    uvloop.run(compare(options.lines))
