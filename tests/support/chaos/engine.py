"""The fake engine, with an id of its own in every answer, and ways to fail while it stays up."""

import argparse
import asyncio
import random
import time
import uuid

import uvloop
from aiohttp import web

from support.engine import EVENTS, Engine, prompt_of

WAYS = ("500", "404", "503", "503 with Retry-After", "stall", "nonsense")


class NeverTheSame(Engine):
    """A result that changed would show it."""

    def _completion(self, *arguments):
        whole, events = super()._completion(*arguments)
        own = uuid.uuid4().hex
        return whole | {"id": own}, (piece.replace(b"cmpl-1", own.encode()) for piece in events)


class Breakable(NeverTheSame):
    """Fails in one of `WAYS` until a time, test requests included, while `/health` passes.

    When it is sound, it still answers 500 to prompts that start with "poison".
    """

    way, until = None, 0.0

    def add_routes(self, app):
        super().add_routes(app)
        app.router.add_post("/break", self._break)
        app.router.add_post("/hurry", self._hurry)

    async def _break(self, request):
        order = await request.json()
        if order["until"] > self.until:
            self.way, self.until = order["way"], order["until"]
        return web.Response()

    async def _hurry(self, request):
        self.token = 0
        return web.Response()

    def _is_broken(self):
        return time.time() < self.until

    async def answer(self, request, body):
        while self._is_broken() and self.way == "stall":
            await asyncio.sleep(0.05)
        if self._is_broken() and self.way == "nonsense":
            return _nonsense(request)
        if self._is_broken():
            headers = {"retry-after": "1"} if "Retry-After" in self.way else None
            error = {"message": "the engine is broken"}
            return web.json_response({"error": error}, status=int(self.way[:3]), headers=headers)
        if prompt_of(body).startswith("poison"):
            return web.json_response({"error": {"message": "this prompt crashed"}}, status=500)
        return await super().answer(request, body)


def _nonsense(request):
    noise = random.randbytes(200)
    bodies = (noise, b"", b"<html>It works!</html>", b'{"choices": [{"te', b"{}", b"[1]", None)
    body = random.choice(bodies)
    if body is None:  # not even HTTP
        request.transport.write(noise)
        request.transport.close()
    headers = random.choice((EVENTS, {"content-type": "application/json"}))
    return web.Response(body=body, headers=headers)


async def _serve(port, token):
    engine = Breakable(token=token)
    engine.port, engine.remember = port, False
    await engine.start()
    await asyncio.Event().wait()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--port", type=int)
    parser.add_argument("--token", type=float)
    uvloop.run(_serve(**vars(parser.parse_args())))
