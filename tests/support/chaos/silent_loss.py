"""An engine goes silent under 8 streams and 8 lines, on two replicas with default timings.

`lose` runs this module in user, network and mount namespaces of its own, so no packet and no
change of a route or of /etc/hosts reaches the machine. The engine has another network namespace,
behind a veth pair.
"""

import asyncio
import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import uvloop

from support.browser import browser_page, open_calm_dashboard, wait_for_problem
from support.real_engines import temporary_stack
from support.stack import Process, collect, job_file, policy, pool, text_of
from support.waiting import until
from support.writer import Writer, answer_to

WAYS = ("leaves DNS", "drops packets", "loses its route", "freezes", "is replaced")
DOOMED, SPARE, PORT = "10.9.0.2", "10.9.1.2", 8000
_COMMAND = (sys.executable, "-m", "support.chaos.silent_loss")
_TESTS = Path(__file__).parents[2]
_TOKEN_SECONDS, _REPLACEMENT_SECONDS = 0.05, 5


async def lose(way, screenshot=""):
    """Returns the seconds until all work had moved and the page said so, and the wrong answers."""
    private = ("unshare", "--map-root-user", "--net", "--mount")
    child = await asyncio.create_subprocess_exec(
        *private, *_COMMAND, way, screenshot, cwd=_TESTS, stdout=subprocess.PIPE
    )
    printed, _ = await child.communicate()
    assert child.returncode == 0, printed.decode()
    return json.loads(printed.splitlines()[-1])


def _run(command):
    subprocess.run(command.split(), check=True)


class _Pod(Process):
    """The doomed engine, on a host of its own."""

    def __init__(self, stack):
        super().__init__(["unshare", "--net", *_COMMAND], stack.path("log"))
        self.spawn()
        stack.cleanup.callback(self.kill)

    async def connect(self):
        pid, own = self.process.pid, Path("/proc/self/ns/net").readlink()
        await until(lambda: Path(f"/proc/{pid}/ns/net").readlink() != own)
        _run(f"ip link add name node type veth peer name pod netns {pid}")
        _run("ip address add 10.9.0.1/24 dev node")
        _run("ip link set node up")
        self.inside(f"ip address add {DOOMED}/24 dev pod")
        self.inside("ip link set pod up")

    def inside(self, command):
        _run(f"nsenter --target {self.process.pid} --net {command}")


async def _writer_at(stack, host):
    engine = Writer(token=_TOKEN_SECONDS, parses=False)
    engine.port = PORT
    stack.cleanup.push_async_callback(engine.stop)
    return await engine.start(host)


async def _silence(way, stack, pod, list_hosts):
    """Causes the fault. Returns the engine that replaces the pod, if one does."""
    if way == "freezes":
        pod.send(signal.SIGSTOP)
    elif way == "loses its route":
        _run(f"ip route add unreachable {DOOMED}/32")
    else:
        pod.inside("ip address flush dev pod")
    if way == "leaves DNS":
        list_hosts()
        await asyncio.sleep(_REPLACEMENT_SECONDS)
        list_hosts(SPARE)
    elif way == "is replaced":
        _run(f"ip address add {DOOMED}/32 dev lo")
        return await _writer_at(stack, DOOMED)
    return None


async def _scenario(stack, page, way, screenshot):
    _run("ip link set lo up")
    _run(f"ip address add {SPARE}/32 dev lo")
    (hosts := stack.path("hosts")).touch()
    _run(f"mount --bind {hosts} /etc/hosts")
    (name_service := stack.path("nsswitch")).write_text("hosts: files\n")
    _run(f"mount --bind {name_service} /etc/nsswitch.conf")

    def list_hosts(*addresses):
        hosts.write_text("".join(f"{address} engines.test\n" for address in addresses))

    async def all_have(condition):
        found = [(await front.client.list_pools())[0] for front in fronts]
        return all(map(condition, found))

    def healthy(count):
        return lambda: all_have(lambda found: sum(e.healthy for e in found.endpoints) == count)

    await (pod := _Pod(stack)).connect()
    list_hosts(DOOMED)
    spare, redis = await _writer_at(stack, SPARE), await stack.redis()
    rules = policy(pool(f"dns+http://engines.test:{PORT}"))
    fronts = [await stack.router_process(rules, redis=redis) for _ in range(2)]
    await until(healthy(1))
    await until(lambda: all_have(lambda found: "plain_chat" in found.endpoints[0].features))
    await open_calm_dashboard(page, fronts[1])

    questions = [f"write 400 number {number}" for number in range(16)]
    job = await fronts[0].client.submit_job(job_file(questions[8:]))
    streams = asyncio.gather(
        *(collect(fronts[n % 2].client.stream_generate(q)) for n, q in enumerate(questions[:8]))
    )
    await until(lambda: all_have(lambda found: found.running == 16))
    if way not in ("leaves DNS", "is replaced"):
        list_hosts(DOOMED, SPARE)
        await until(healthy(2))

    async def seconds_until(event):
        await event
        return time.monotonic() - silent_at

    silent_at = time.monotonic()
    # A replaced engine leaves nothing wrong, and a pod that has left DNS is no longer listed.
    named = {"is replaced": None, "leaves DNS": "gpu"}.get(way, DOOMED)
    shown = named and asyncio.create_task(seconds_until(wait_for_problem(page, named)))
    survivor = await _silence(way, stack, pod, list_hosts) or spare
    moved_after = await seconds_until(until(lambda: survivor.running >= 16, 40))
    shown_after = shown and await shown
    if screenshot:
        await page.screenshot(path=screenshot)
    survivor.token = 0
    answers = ["".join(reply.text for reply in replies) for replies in await streams]
    await fronts[0].client.wait_for_job(job.id, timeout=60)
    answers += map(text_of, await collect(fronts[0].client.results(job.id)))
    wrong = sum(answer != answer_to(q) for answer, q in zip(answers, questions, strict=True))
    return {"moved_after": moved_after, "shown_after": shown_after, "wrong_answers": wrong}


async def _main(way=None, screenshot=""):
    async with temporary_stack() as stack:
        if way is None:  # This process is the pod.
            await _writer_at(stack, "0.0.0.0")
            await asyncio.Event().wait()
        async with browser_page() as page:
            result = await _scenario(stack, page, way, screenshot)
    print(json.dumps(result))


if __name__ == "__main__":
    uvloop.run(_main(*sys.argv[1:]))
