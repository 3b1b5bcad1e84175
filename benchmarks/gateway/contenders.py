"""Starts each gateway on its own core, in front of one engine, and meters its process tree."""

import argparse
import asyncio
import contextlib
import fcntl
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Awaitable, Sequence
from pathlib import Path

import psutil
import yaml

from benchmarks.gateway.callers import KEY, call_over_http
from benchmarks.gateway.echo_engine import MODEL, EchoEngine
from support.stack import CROSSDOCK, Process
from support.tools import tool
from support.waiting import free_port

_HERE = Path(__file__).parent
_ROOT = _HERE.parents[1]
_PEERS = _ROOT / ".tools" / "peers"
_PEER_PACKAGES = ("smg==1.13.0", "litellm[proxy]==1.108.22", "granian==2.8.10", "pyqwest==0.16.0")
# LiteLLM fetches these tables from the internet unless told to use its own copies.
_LITELLM_DOWNLOADS = (
    "MODEL_COST_MAP",
    "ANTHROPIC_BETA_HEADERS",
    "AUTOROUTER_PRESETS",
    "BLOG_POSTS",
    "POLICY_TEMPLATES",
)

# None matches, so every call is tried against all five.
_RULES = (
    '"job" in labels && labels.job == "eval"',
    "prompt_tokens > 300000 && !stream",
    'tenant == "crawler" && model.startsWith("llama")',
    '"x-team" in headers && headers["x-team"] == "research"',
    'path == "/v1/embeddings" || max_tokens > 8000',
)
_NGINX = """
daemon off; master_process off; pid nginx.pid; error_log stderr; user {user} {group};
events {{ worker_connections 4096; }}
http {{
  access_log off; keepalive_requests 100000000;
  client_body_temp_path tmp; proxy_temp_path tmp; fastcgi_temp_path tmp;
  uwsgi_temp_path tmp; scgi_temp_path tmp;
  upstream engine {{ server 127.0.0.1:{engine}; keepalive 64; keepalive_requests 100000000; }}
  server {{
    listen 127.0.0.1:{port};
    location / {{
      proxy_pass http://engine; proxy_http_version 1.1;
      proxy_set_header Connection ""; proxy_buffering off;
    }}
  }}
}}
"""


def _peer_program(name: str) -> Path:
    installed, wanted = _PEERS / "complete", " ".join(_PEER_PACKAGES)
    _PEERS.mkdir(parents=True, exist_ok=True)
    with (_PEERS / "lock").open("w") as lock:  # Cases that run side by side all come here at once.
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not installed.exists() or installed.read_text() != wanted:
            subprocess.run([sys.executable, "-m", "venv", _PEERS], check=True)
            subprocess.run([_PEERS / "bin" / "pip", "install", "-q", *_PEER_PACKAGES], check=True)
            installed.write_text(wanted)
    return _PEERS / "bin" / name


def smg_command(port: int, urls: Sequence[str], options: Sequence[str]) -> list:
    command = [_peer_program("smg"), "launch", "--host", "127.0.0.1", "--port", port, *options]
    command += ["--backend", "vllm", "--log-level", "warn", "--history-backend", "none"]
    command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()]
    return [*command, "--disable-tokenizer-autoload", "--worker-urls", *urls]


class Contender(Process):
    """One gateway's process tree, with meters for its CPU time and memory."""

    name: str
    port: int
    grpc: str

    def tree(self) -> list[psutil.Process]:
        root = psutil.Process(self.process.pid)
        return [root, *root.children(recursive=True)]

    def cpu_seconds(self) -> float:
        """By the kernel's nanosecond clocks: the usual ticks of 10 ms are too coarse for a turn."""
        total = 0.0
        for process in self.tree():
            with contextlib.suppress(psutil.NoSuchProcess, OSError):
                clock = (~process.pid << 3) | 2  # what clock_getcpuclockid(3) returns on Linux
                total += time.clock_gettime(clock) + sum(process.cpu_times()[2:4])  # ended children
        return total

    def megabytes(self) -> float:
        return sum(process.memory_info().rss for process in self.tree()) / 1e6

    async def microseconds_each(self, work: Awaitable[list], units_each: int = 1) -> float:
        before = self.cpu_seconds()
        done = len(await work)
        return (self.cpu_seconds() - before) / (done * units_each) * 1e6


class Bench:
    """The fake engine, and the gateways that are started in front of it."""

    def __init__(self, folder: Path, options: argparse.Namespace) -> None:
        self.folder, self.core, self.without = folder, options.core, options.without
        self.seconds, self.rounds = options.seconds, options.rounds
        self.engine = EchoEngine()
        self._started: list[Contender] = []

    async def __aenter__(self) -> "Bench":
        await self.engine.start()
        return self

    async def __aexit__(self, *exception: object) -> None:
        for contender in self._started:
            if contender.alive:
                await contender.stop(signal.SIGTERM)  # a background job may ignore SIGINT
        self.engine.stop()

    async def medians(self, contenders: list[Contender], measure) -> dict[str, float]:
        """Each contender's median. They take turns, so that machine noise affects all alike."""
        figures: dict[str, list[float]] = {contender.name: [] for contender in contenders}
        for _ in range(self.rounds):
            for contender in contenders:
                figures[contender.name].append(await measure(contender))
        return {name: statistics.median(values) for name, values in figures.items()}

    async def crossdock(
        self,
        endpoints: int = 1,
        slots: int = 256,
        **settings: object,
    ) -> Contender:
        """Starts a router with keys, five rules, prices, metrics and its private Redis."""
        urls = [f"{self.engine.url}/{number}" for number in range(endpoints)]
        pool = {"accelerator": "cpu", "engine": "vllm", "endpoints": urls, "max_concurrency": slots}
        rules = {
            "version": 1,
            "pools": {"main": pool | {"usd_per_endpoint_hour": 6.0} | settings},
            "classify": [
                {"name": f"rule-{number}", "when": when, "lane": "batch"}
                for number, when in enumerate(_RULES)
            ],
            "lanes": {"interactive": {"pools": ["main"]}, "batch": {"pools": ["main"]}},
            "tenants": {"chat": {"key_env": "CHAT_KEY", "admin": True}},
        }
        name = f"Crossdock-{len(self._started)}"
        port, grpc = free_port(), f"127.0.0.1:{free_port()}"
        (policy := self.folder / f"{name}.yaml").write_text(yaml.safe_dump(rules))
        command = [*CROSSDOCK, "serve", "--policy", policy, "--state-dir", self.folder / name]
        command += ["--http", f"127.0.0.1:{port}", "--grpc", grpc]
        contender = await self._start(name.removesuffix("-0"), port, command, CHAT_KEY=KEY)
        contender.grpc = grpc
        return contender

    async def smg(self, policy: str = "round_robin") -> Contender:
        port = free_port()
        command = smg_command(port, [self.engine.url], ["--policy", policy])
        name = "SMG" if policy == "round_robin" else f"SMG {policy}"
        return await self._start(name, port, command, HF_HUB_OFFLINE="1")

    async def litellm(self) -> Contender:
        target = {"model": f"openai/{MODEL}", "api_base": f"{self.engine.url}/v1", "api_key": "x"}
        settings = {
            "model_list": [{"model_name": MODEL, "litellm_params": target}],
            "general_settings": {"master_key": KEY},
            "litellm_settings": {"telemetry": False},
        }
        (config := self.folder / "litellm.yaml").write_text(yaml.safe_dump(settings))
        port = free_port()
        command = [_peer_program("litellm"), "--config", config, "--host", "127.0.0.1"]
        command += ["--port", port, "--telemetry", "False"]
        offline = {f"LITELLM_LOCAL_{table}": "True" for table in _LITELLM_DOWNLOADS}
        offline |= {"AWS_EC2_METADATA_DISABLED": "true", "HF_HUB_OFFLINE": "1"}
        return await self._start("LiteLLM", port, command, LITELLM_LOG="ERROR", **offline)

    async def nginx(self) -> Contender:
        port, config = free_port(), self.folder / "nginx.conf"
        owner = {"user": self.folder.owner(), "group": self.folder.group()}
        config.write_text(_NGINX.format(engine=self.engine.port, port=port, **owner))
        command = [await tool("nginx"), "-p", self.folder, "-e", "stderr", "-c", config]
        return await self._start("nginx", port, command)

    async def granian(self) -> Contender:
        port = free_port()
        command = [_peer_program("granian"), "--host", "127.0.0.1", "--port", port]
        command += ["--interface", "rsgi", "--loop", "uvloop", "--working-dir", _HERE]
        command += ["bare_granian:relay"]
        return await self._start("bare granian and pyqwest", port, command, ENGINE=self.engine.url)

    async def bare_grpc(self) -> Contender:
        port = free_port()
        command = [sys.executable, _HERE / "bare_grpc.py", f"127.0.0.1:{port}", self.engine.url]
        contender = await self._start("bare relay", port, command, speaks_http=False)
        contender.grpc = f"127.0.0.1:{port}"
        return contender

    async def _start(
        self, name: str, port: int, command: list, speaks_http: bool = True, **environment: str
    ) -> Contender:
        log = self.folder / f"{name}.log"
        contender = Contender(["taskset", "-c", self.core, *command], log, **environment)
        contender.name, contender.port = name, port
        contender.spawn()
        self._started.append(contender)
        await contender.listening(port)
        if speaks_http:
            for _ in range(40):  # a gateway listens before it has found its engine
                with contextlib.suppress(RuntimeError, OSError):
                    await call_over_http(port, 0.1, connections=1)
                    break
                await asyncio.sleep(0.5)
            await call_over_http(port, 1)
        return contender
