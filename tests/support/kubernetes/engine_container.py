"""A fake engine in place of the container of a pool's pod. It runs in the node's own process."""

import asyncio
import contextlib
from dataclasses import dataclass

from aiohttp import web

from support.engine import is_test
from support.kubernetes.network import ip
from support.writer import Writer


@dataclass
class EngineSpeed:
    """How long the engines that start from now on take."""

    load_seconds: float = 0.5
    token_seconds: float = 0.02


class _PodWriter(Writer):
    def __init__(self, **settings):
        super().__init__(**settings)
        self.answers, self.work = [], []
        """The `Generation` of each request but the router's probes, and of those still running."""
        self.is_stopping = False

    async def write(self, request, generation):
        if self.is_stopping:
            raise web.HTTPServiceUnavailable
        if is_test(request):
            return await super().write(request, generation)
        self.answers.append(generation)
        self.work.append(generation)
        try:
            return await super().write(request, generation)
        finally:
            self.work = [each for each in self.work if each is not generation]


class EngineContainer:
    """Takes its model, port and shutdown timeout from the chart's arguments."""

    def __init__(self, spec, address, speed):
        flags = dict(word.partition("=")[::2] for word in spec["args"])
        is_vllm = "--model" not in flags
        self.model = spec["args"][0] if is_vllm else flags["--model"]
        self.engine = _PodWriter(models=[self.model], token=speed.token_seconds, parses=False)
        self.engine.port = spec["ports"][0]["containerPort"]
        # Unless it has a timeout, vLLM aborts its requests. Crossdock's worker finishes them.
        self._shutdown_seconds = float(flags.get("--shutdown-timeout", 0 if is_vllm else 3600))
        self._address, self._load_seconds = address, speed.load_seconds
        self._terminated = asyncio.Event()

    async def run(self):
        """Returns when the engine has exited. To cancel this is to kill it."""
        await ip(f"address replace {self._address}/32 dev lo")
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._terminated.wait(), self._load_seconds)
            return
        try:
            await self.engine.start(self._address)
            await self._terminated.wait()
            self.engine.is_stopping = True
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._shutdown_seconds):
                    while self.engine.work:
                        await asyncio.sleep(0.05)
        finally:
            await self.engine.stop()

    def terminate(self):
        self._terminated.set()

    async def disconnect(self):
        """From now on, packets to the pod get no answer, as when its machine has gone."""
        await ip(f"address del {self._address}/32 dev lo")
