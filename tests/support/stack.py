"""Real routers, in this process or in their own, with real Redis servers and fake engines."""

import asyncio
import contextlib
import hashlib
import json
import os
import signal
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import aiohttp
import openai
import yaml

from crossdock import AsyncClient, CrossdockError
from crossdock.v1 import admin_pb2
from crossdock_policies.tuning import SchedulerTimings
from crossdock_router.app import running_router
from crossdock_router.limits import Limits
from crossdock_router.settings import Address, Settings
from crossdock_router.store.embedded import redis_server
from crossdock_router.timings import Timings
from support.engine import MODEL, Engine
from support.waiting import free_port, until

CROSSDOCK = (sys.executable, "-m", "crossdock_router")
_TESTS = Path(__file__).parent.parent


def keyed(key, **settings):
    """A tenant's entry in the policy."""
    return {"key_sha256": hashlib.sha256(key.encode()).hexdigest()} | settings


def pool(*engines, accelerator="cpu", **settings):
    urls = [engine if isinstance(engine, str) else engine.url for engine in engines]
    return {"accelerator": accelerator, "engine": "vllm", "endpoints": urls} | settings


def policy(gpu, tpu=None, *, interactive=None, batch=None, **sections):
    """Pool gpu serves chat, and pool tpu (or else gpu too) the batch lane."""
    pools = {"gpu": gpu, "tpu": tpu} if tpu else {"gpu": gpu}
    pools = {name: p if isinstance(p, dict) else pool(p) for name, p in pools.items()}
    lanes = {
        "interactive": {"pools": ["gpu"]} | (interactive or {}),
        "batch": {"pools": ["tpu" if tpu else "gpu"]} | (batch or {}),
    }
    return {"version": 1, "pools": pools, "lanes": lanes} | sections


def chat(text, **fields):
    return {"model": MODEL, "messages": [{"role": "user", "content": text}]} | fields


def job_file(prompts, **fields):
    lines = (
        {"custom_id": f"id-{n}", "method": "POST", "url": "/v1/chat/completions"}
        | {"body": chat(prompt, **fields)}
        for n, prompt in enumerate(prompts)
    )
    return "".join(json.dumps(line) + "\n" for line in lines).encode()


def text_of(result):
    return result["response"]["body"]["choices"][0]["message"]["content"]


async def collect(stream):
    return [item async for item in stream]


@dataclass
class Finished:
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out)


async def run_cli(*arguments, stdin=b"", cwd=None, **environment):
    process = await asyncio.create_subprocess_exec(
        *CROSSDOCK,
        *map(str, arguments),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        cwd=cwd,
        env=os.environ | environment,
    )
    out, err = await process.communicate(stdin)
    assert b"Traceback" not in err, err.decode()
    return Finished(process.returncode, out.decode(), err.decode())


class Process:
    """A child that can be killed, frozen and started again."""

    def __init__(self, command, log, **environment):
        self.command, self.log, self.environment = [str(word) for word in command], log, environment
        self.process = None

    def spawn(self):
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                self.command, stdout=log, stderr=log, env=os.environ | self.environment
            )

    def send(self, number):
        self.process.send_signal(number)

    def kill(self):
        self.process.kill()
        self.process.wait()

    @property
    def alive(self):
        return self.process.poll() is None

    async def stop(self, number=signal.SIGINT):
        self.send(number)
        self.send(signal.SIGCONT)
        try:
            await until(lambda: not self.alive, 70)
        finally:
            self.kill()
        return self.process.returncode

    async def listening(self, port):
        async def accepts():
            assert self.alive, self.log.read_text()
            with contextlib.suppress(OSError):
                (await asyncio.open_connection("127.0.0.1", port))[1].close()
                return True

        await until(accepts, 120)


class RedisServer(Process):
    def __init__(self, program, folder, options=(), certificates=None):
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        folder.mkdir(parents=True)
        usual = ["--bind", "127.0.0.1", "--dir", folder, "--save", ""]
        if certificates:
            self.url = f"rediss://127.0.0.1:{self.port}?ssl_ca_certs={certificates.ca}"
            usual += ["--port", 0, "--tls-port", self.port, "--tls-ca-cert-file", certificates.ca]
            usual += ["--tls-cert-file", certificates.cert, "--tls-key-file", certificates.key]
            usual += ["--tls-auth-clients", "no", "--tls-replication", "yes"]
        else:
            usual += ["--port", self.port]
        super().__init__([program, *usual, *options], folder / "redis.log")

    async def start(self):
        self.spawn()
        await self.listening(self.port)
        return self


class Front:
    """A router as its callers see it."""

    def __init__(self, stack, policy_file, grpc, http):
        self.policy_file, self.grpc, self.url = policy_file, str(grpc), f"http://{http}"
        self._stack = stack
        self.client = self.client_for(None)
        self.openai = self.openai_for("none")

    def client_for(self, key):
        client = AsyncClient(self.grpc, api_key=key)
        self._stack.cleanup.push_async_callback(client.close)
        return client

    def openai_for(self, key, path="/v1"):
        client = openai.AsyncOpenAI(
            base_url=self.url + path, api_key=key, max_retries=0, _strict_response_validation=True
        )
        self._stack.cleanup.push_async_callback(client.close)
        return client

    async def request(self, method, path, **options):
        async with self._stack.session.request(method, self.url + path, **options) as response:
            response.content_bytes = await response.read()
            return response

    async def post(self, body, path="/v1/chat/completions", **headers):
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        return await self.request("POST", path, json=body, headers=headers)

    async def is_ready(self):
        with contextlib.suppress(aiohttp.ClientError):
            return (await self.request("GET", "/readyz")).status == 200

    async def cli(self, *arguments, **options):
        return await run_cli(*arguments, CROSSDOCK_SERVER=self.grpc, **options)

    async def admin(self, name, key=None, **fields):

        client = self.client_for(key) if key else self.client
        request = getattr(admin_pb2, f"{name}Request")(**fields)
        return await client.call(getattr(client.admin, name), request)

    async def apply(self, rules, **fields):
        return await self.admin("ApplyPolicy", text=yaml.safe_dump(rules), **fields)

    async def running(self):
        return sum(found.running for found in await self.client.list_pools())

    async def run_job(self, data, **options):
        job = await self.client.submit_job(data, **options)
        job = await self.client.wait_for_job(job.id, timeout=60)
        return job, await collect(self.client.results(job.id))

    async def job_reaches(self, job_id, condition):
        async def reached():
            job = await self.client.get_job(job_id)
            return condition(job) and job

        return await until(reached, 60)

    async def wait_through_outages(self, job_id):
        async def ended():
            with contextlib.suppress(CrossdockError):
                return await self.client.wait_for_job(job_id, timeout=60)

        return await until(ended, 90)


class Stack:
    """Starts things, and stops them all at the end."""

    def __init__(self, folder):
        self.folder = folder
        self.blobs = folder / "blobs"
        self.cleanup = contextlib.AsyncExitStack()
        self._count = 0
        self.timings, self.limits = Timings(), Limits()

    async def __aenter__(self):
        connector = aiohttp.TCPConnector(limit=0)
        self.session = await self.cleanup.enter_async_context(
            aiohttp.ClientSession(connector=connector)
        )
        return self

    async def __aexit__(self, *exception):
        await self.cleanup.aclose()

    def use_timings(self, **changes):
        """For the routers that start in this process from now on, as is `use_limits`."""
        own = {name: changes.pop(name) for name in SchedulerTimings._fields if name in changes}
        scheduler = self.timings.scheduler._replace(**own)
        self.timings = replace(self.timings, **changes, scheduler=scheduler)

    def use_limits(self, **changes):
        self.limits = replace(self.limits, **changes)

    def path(self, kind):
        self._count += 1
        return self.folder / f"{kind}-{self._count}"

    async def engine(self, kind=Engine, host="127.0.0.1", tls=None, **settings):
        engine = await kind(**settings).start(host, tls)
        self.cleanup.push_async_callback(engine.stop)
        return engine

    async def redis(self, *options, program=None, certificates=None):
        program = program or await redis_server()
        server = RedisServer(program, self.path("redis"), options, certificates)
        await server.start()
        self.cleanup.callback(server.kill)
        return server

    def write_policy(self, rules):
        if isinstance(rules, os.PathLike):
            return rules
        path = self.path("policy").with_suffix(".yaml")
        path.write_text(yaml.safe_dump(rules))
        return path

    async def router(self, rules, redis=None, **settings):
        """In this process. With `redis`, routers are replicas that share it and the blobs."""
        anywhere = Address("127.0.0.1", 0)
        usual = {"grpc": anywhere, "http": anywhere, "state_dir": self.path("state")}
        usual |= {"timings": self.timings, "limits": self.limits}
        if redis:
            usual |= {"redis": getattr(redis, "url", redis), "blobs": str(self.blobs)}
        path, own = self.write_policy(rules), contextlib.AsyncExitStack()
        router = await own.enter_async_context(running_router(Settings(path, **usual | settings)))
        self.cleanup.push_async_callback(own.aclose)
        await router.ready.wait()
        front = Front(self, path, router.grpc_address, router.http_address)
        front.router, front.stop = router, own.aclose
        return front

    async def router_process(self, rules, *flags, redis=None, through=(), **environment):
        """`crossdock serve`. Its `start` brings it back with the same ports and state."""
        path, state = self.write_policy(rules), self.path("state")
        grpc, http = (f"127.0.0.1:{free_port()}" for _ in range(2))
        command = [*through, *CROSSDOCK, "serve", "--policy", path, "--state-dir", state]
        command += ["--grpc", grpc, "--http", http]
        if redis:
            command += ["--redis", getattr(redis, "url", redis), "--blobs", self.blobs]
        front = Front(self, path, grpc, http)
        front.state_dir = state
        front.process = child = Process([*command, *flags], self.path("log"), **environment)

        async def start():
            child.spawn()
            await child.listening(int(http.rpartition(":")[2]))
            await until(front.is_ready)
            await front.client._channel.channel_ready()

        async def stop():
            await child.stop()
            with contextlib.suppress(OSError):  # the private Redis of a killed router
                os.kill(int((state / "redis" / "redis.pid").read_text()), signal.SIGKILL)

        front.start = start
        self.cleanup.push_async_callback(stop)
        await start()
        return front

    async def engine_process(self, *flags, module="support.engine"):
        port = free_port()
        command = [sys.executable, "-m", module, "--port", port, *flags]
        child = Process(command, self.path("log"), PYTHONPATH=str(_TESTS))
        child.url, child.port = f"http://127.0.0.1:{port}", port
        child.spawn()
        self.cleanup.callback(child.kill)
        await child.listening(port)
        return child
