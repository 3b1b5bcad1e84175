"""A worker's life: bind, load, serve, drain."""

import asyncio
import dataclasses
import gc
import os
import signal
import sys
import threading
import time
from typing import Any

import structlog
from aiohttp import web

from crossdock_backends.worker.api.server import Server
from crossdock_backends.worker.engine import Engine
from crossdock_backends.worker.errors import RequestError, WorkerError
from crossdock_backends.worker.loading import load_model
from crossdock_backends.worker.settings import Settings

_STOP_SECONDS = 2.0


class Worker:
    """The worker process: an HTTP server, and a thread that loads and runs the model."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._log = structlog.get_logger()
        self._loop = asyncio.get_running_loop()
        self._server = Server()
        self._engine: Engine[Any, Any] | None = None
        self._failure: WorkerError | None = None
        self._stop = asyncio.Event()
        self._drain: asyncio.Task[None] | None = None
        # One thread loads and runs the model, because math libraries keep a pool for each thread.
        self._thread = threading.Thread(target=self._load_and_run, name="engine", daemon=True)

    async def serve(self, host: str, port: int) -> None:
        """Returns after SIGINT or SIGTERM, and raises WorkerError on any other end."""
        self._loop.add_signal_handler(signal.SIGINT, self._stop.set)
        self._loop.add_signal_handler(signal.SIGTERM, self._stop_when_idle)
        runner = web.AppRunner(
            self._server.app,
            handler_cancellation=True,  # A hang-up must abort the request's work.
            access_log=None,
            shutdown_timeout=_STOP_SECONDS,
        )
        await runner.setup()
        try:
            await _listen(runner, host, port)
            bound = f"{host}:{runner.addresses[0][1]}"
            self._log.info("loading", model=self._settings.model, http=bound)
            self._thread.start()
            await self._stop.wait()
            if self._engine:
                self._engine.stop(
                    RequestError(str(self._failure), status=500)
                    if self._failure
                    else RequestError("The worker is shutting down.", status=503)
                )
        finally:
            await runner.cleanup()
        if self._failure:
            raise self._failure
        self._log.info("stopped")
        self._thread.join(_STOP_SECONDS if self._engine else 0)
        if self._thread.is_alive():
            # A download or a compilation cannot be cancelled, and would hold up or crash an exit.
            sys.stderr.flush()
            os._exit(0)

    def _stop_when_idle(self) -> None:
        if self._drain:
            self._stop.set()
            return
        self._log.info("draining")
        self._drain = self._loop.create_task(self._server.drain())
        self._drain.add_done_callback(lambda _: self._stop.set())

    def _load_and_run(self) -> None:
        try:
            self._load().run()
            return
        except WorkerError as error:
            self._failure = error
        except Exception as error:
            if self._engine:
                # The KV cache and the device may be corrupt, so only a restart is safe.
                self._log.exception("step failed")
            doing = "run" if self._engine else "load"
            cause = str(error).strip().partition("\n")[0] or type(error).__name__
            self._failure = WorkerError(f"Cannot {doing} model '{self._settings.model}': {cause}")
        self._loop.call_soon_threadsafe(self._stop.set)

    def _load(self) -> Engine[Any, Any]:
        started = time.monotonic()
        model = load_model(self._settings)
        # A full collection would walk the frameworks' million objects, and stall a step.
        gc.collect()
        gc.freeze()
        stepper: Any = model.stepper
        self._engine = Engine(stepper, self._loop)
        self._loop.call_soon_threadsafe(self._server.open, model, self._engine)
        self._log.info(
            "ready",
            model=model.name,
            **dataclasses.asdict(model.hardware),
            max_model_len=model.max_model_len,
            seconds=round(time.monotonic() - started, 1),
        )
        return self._engine


async def _listen(runner: web.AppRunner, host: str, port: int) -> None:
    try:
        await web.TCPSite(runner, host, port, backlog=1024).start()
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise WorkerError(
            f"Cannot listen on {host}:{port}: {cause}. Choose another address with --http."
        ) from None


async def serve(settings: Settings, host: str, port: int) -> None:
    await Worker(settings).serve(host, port)
