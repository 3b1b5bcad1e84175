"""The fake engine, with an id of its own in every answer. A result that changed would show it."""

import argparse
import asyncio
import uuid

import uvloop

from support.engine import Engine


class NeverTheSame(Engine):
    def _completion(self, *arguments):
        whole, events = super()._completion(*arguments)
        return whole | {"id": uuid.uuid4().hex}, events


async def _serve(port, token):
    engine = NeverTheSame(token=token)
    engine.port, engine.remember = port, False
    await engine.start()
    await asyncio.Event().wait()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--port", type=int)
    parser.add_argument("--token", type=float)
    uvloop.run(_serve(**vars(parser.parse_args())))
