"""Serves a model in this process, on a free loopback port."""

import asyncio
import json
import threading
from contextlib import asynccontextmanager
from dataclasses import dataclass

import aiohttp
import openai
from aiohttp import web

from crossdock_backends.worker.api.server import Server
from crossdock_backends.worker.engine import Engine
from crossdock_backends.worker.errors import RequestError


@dataclass
class Served:
    server: Server
    engine: Engine
    http: aiohttp.ClientSession
    sdk: openai.AsyncOpenAI
    url: str


@asynccontextmanager
async def running(stepper):
    engine = Engine(stepper, asyncio.get_running_loop())
    thread = threading.Thread(target=engine.run, daemon=True)
    thread.start()
    try:
        yield engine
    finally:
        engine.stop(RequestError("The test is over.", status=503))
        await asyncio.to_thread(thread.join, 10)


@asynccontextmanager
async def served(model):
    server = Server()
    runner = web.AppRunner(server.app, handler_cancellation=True, shutdown_timeout=1)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    sdk = openai.AsyncOpenAI(
        base_url=f"{url}/v1", api_key="unused", max_retries=0, _strict_response_validation=True
    )
    try:
        async with running(model.stepper) as engine, aiohttp.ClientSession(url) as http, sdk:
            server.open(model, engine)
            yield Served(server, engine, http, sdk, url)
    finally:
        await runner.cleanup()


async def until(condition) -> None:
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.005)


async def events(reply) -> list:
    lines = [line[6:].strip() async for line in reply.content if line.startswith(b"data: ")]
    return ["[DONE]" if line == b"[DONE]" else json.loads(line) for line in lines]
