"""A webhook receiver that takes only the events which OpenAI's SDK verifies."""

import asyncio
import hashlib

import openai
from aiohttp import web

from support.waiting import free_port

SECRET = "whsec_c2hpcHMgY29tZSBpbiBhdCBkYXdu"


class Receiver:
    def __init__(self):
        self.port, self.status, self.hangs = free_port(), 200, False
        self.url = f"http://127.0.0.1:{self.port}/events"
        self.events = {}
        self.tries = 0
        self._webhooks = openai.OpenAI(api_key="none", webhook_secret=SECRET).webhooks

    def tenant(self, name, **settings):
        """The entry of a tenant whose key is its name. The router needs SECRET in HOOK_SECRET."""
        webhook = {"url": self.url, "secret_env": "HOOK_SECRET"}
        key = hashlib.sha256(name.encode()).hexdigest()
        return {name: {"key_sha256": key, "webhook": webhook} | settings}

    async def start(self, *_):
        app = web.Application()
        app.router.add_post("/events", self._take)
        self._runner = web.AppRunner(app, shutdown_timeout=0.1, handler_cancellation=True)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self.port).start()
        return self

    async def stop(self):
        await self._runner.cleanup()

    async def _take(self, request):
        event = self._webhooks.unwrap(await request.read(), request.headers)
        self.tries += 1
        if self.hangs:
            await asyncio.Event().wait()
        if self.status == 200:
            self.events[event.data.id] = event.type
        return web.Response(status=self.status)
