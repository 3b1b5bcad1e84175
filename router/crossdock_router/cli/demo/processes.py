"""The demo's processes: two workers and a router, which never outlive it."""

import contextlib
import ctypes
import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

FRAMEWORKS = {"gpu": "torch", "tpu": "jax"}
_PR_SET_PDEATHSIG = 1
_START_SECONDS = 900

_POLICY = """\
version: 1
pools:
  gpu:
    accelerator: {gpu[device]}
    engine: crossdock
    endpoints: [{gpu[url]}]
    max_concurrency: 2
    usd_per_endpoint_hour: 6.00 # an example price
    billing: {billing[0]}
  tpu:
    accelerator: {tpu[device]}
    engine: crossdock
    endpoints: [{tpu[url]}]
    max_concurrency: 8
    usd_per_endpoint_hour: 2.70 # an example price
    billing: {billing[1]}
lanes:
  interactive: {{pools: [gpu], ttft_p95: 2s}}
  batch: {{pools: [tpu], backfill: [gpu]}}
"""


def _free_address(preferred: int = 0) -> str:
    try:
        listener = socket.create_server(("127.0.0.1", preferred))
    except OSError:
        listener = socket.create_server(("127.0.0.1", 0))
    with listener:
        return f"127.0.0.1:{listener.getsockname()[1]}"


def _die_with_parent() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGINT)


class Processes:
    """The demo's child processes, with their addresses and logs."""

    def __init__(self, folder: Path, usual_ports: bool) -> None:
        self.policy_file = folder / "policy.yaml"
        self.grpc = _free_address(50051 if usual_ports else 0)
        self.http = _free_address(8080 if usual_ports else 0)
        self.workers: dict[str, dict[str, str]] = {}
        self._folder = folder
        self._processes: dict[str, subprocess.Popen[bytes]] = {}

    def start_workers(self, model: str) -> None:
        """Starts the workers that are not running, and waits until all are ready."""
        threads = str(max(1, (os.cpu_count() or 2) // 2))
        for pool, framework in FRAMEWORKS.items():
            if f"{framework} worker" in self._processes:
                continue
            worker = self.workers.setdefault(pool, {"url": f"http://{_free_address()}"})
            address = worker["url"].removeprefix("http://")
            self._start(
                f"{framework} worker",
                *("worker", "--framework", framework, "--model", model, "--http", address),
                *("--threads", threads, "--max-batch", "8", "--max-model-len", "1024"),
                # JAX compiles a program for each size of step up to this one.
                *(("--step-tokens", "64") if framework == "jax" else ()),
            )
        for worker in self.workers.values():
            worker |= self._wait_for(f"{worker['url']}/v1/models")["data"][0]["crossdock"]

    def kill_worker(self, pool: str) -> None:
        name = f"{FRAMEWORKS[pool]} worker"
        self._processes[name].kill()
        self._processes.pop(name).wait()

    def write_policy(self, gpu_billing: str = "reserved", tpu_billing: str = "reserved") -> None:
        billing = gpu_billing, tpu_billing
        self.policy_file.write_text(_POLICY.format(**self.workers, billing=billing))

    def start_router(self) -> None:
        self.write_policy()
        self._start(
            "router",
            *("serve", "--policy", str(self.policy_file), "--state-dir", str(self._folder)),
            *("--grpc", self.grpc, "--http", self.http),
        )
        self._wait_for(f"http://{self.http}/readyz")

    def check(self) -> None:
        for name, process in self._processes.items():
            if process.poll() is not None:
                last = self._log(name).read_text(errors="replace").strip().splitlines()[-5:]
                raise click.ClickException("\n".join([f"The {name} stopped:", *last]))

    def stop(self) -> None:
        for process in self._processes.values():
            process.send_signal(signal.SIGINT)
        for process in self._processes.values():
            try:
                process.wait(15)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
        with contextlib.suppress(OSError, ValueError):  # only a killed router leaves its Redis
            os.kill(int((self._folder / "redis" / "redis.pid").read_text()), signal.SIGTERM)

    def _log(self, name: str) -> Path:
        return self._folder / f"{name.replace(' ', '-')}.log"

    def _start(self, name: str, *arguments: str) -> None:
        # The user's own CROSSDOCK_REDIS and the like must not point the demo at a real fleet.
        environment = {k: v for k, v in os.environ.items() if not k.startswith("CROSSDOCK_")}
        environment.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # they may share a GPU
        with self._log(name).open("wb") as log:
            self._processes[name] = subprocess.Popen(
                [sys.executable, "-P", "-m", "crossdock_router", *arguments],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                preexec_fn=_die_with_parent,
            )

    def _wait_for(self, url: str) -> Any:
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        give_up = time.monotonic() + _START_SECONDS
        while time.monotonic() < give_up:
            self.check()
            with contextlib.suppress(OSError), direct.open(url, timeout=5) as answer:
                return json.load(answer)
            time.sleep(0.2)
        raise click.ClickException(f"{url} was not ready within {_START_SECONDS} seconds.")


@contextlib.contextmanager
def running_processes(folder: Path, usual_ports: bool) -> Iterator[Processes]:
    processes = Processes(folder, usual_ports)
    stops = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    for number in stops:
        signal.signal(number, signal.default_int_handler)
    try:
        yield processes
    finally:
        for number in stops:
            signal.signal(number, signal.SIG_IGN)  # a second Ctrl-C must not cut the clean-up short
        processes.stop()
