"""Real engines with a real model, each a process on loopback: our workers and two outside ones."""

import contextlib
import subprocess
import tempfile
from pathlib import Path

import aiohttp
import psutil

from support.python_tools import TOOLS, python_tool
from support.stack import CROSSDOCK, Process, Stack
from support.tools import tool
from support.waiting import free_port, until

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NO_CALLS_HOME = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_UPDATE_CHECK": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
}

_ADDRESS = ("--host", "127.0.0.1", "--port", "{port}")


def worker_command(framework, *flags):
    options = ("--framework", framework, "--model", MODEL, "--http=127.0.0.1:{port}")
    return [*CROSSDOCK, "worker", *options, "--device=cpu", *flags]


def transformers_command(dtype="float32"):
    program = (python_tool("transformers"), "-m", "transformers.cli.transformers")
    # Unless it is told a size, it takes most of the memory.
    batching = ("--continuous-batching", "--cb-num-blocks", "64", "--cb-max-batch-tokens", "256")
    return [*program, "serve", MODEL, *_ADDRESS, "--device", "cpu", "--dtype", dtype, *batching]


async def llama_command(*flags, dtype="float32"):
    weights = TOOLS / f"{MODEL.partition('/')[2]}-{dtype}.gguf"
    if not weights.exists():
        exporter = Path(__file__).with_name("gguf_export.py")
        subprocess.run([python_tool("gguf"), exporter, MODEL, weights, dtype], check=True)
    program = await tool("llama-server", "llama.cpp")
    return [program, "--model", weights, "--alias", MODEL, *_ADDRESS, "--metrics", *flags]


@contextlib.asynccontextmanager
async def temporary_stack():
    """For benchmarks, which have no fixtures."""
    with tempfile.TemporaryDirectory() as folder:
        async with Stack(Path(folder)) as stack:
            yield stack


async def start_engine(stack, command, patience=900, **environment):
    """Runs a command that has `{port}` in it until the stack closes. Returns once it is healthy."""
    port = free_port()
    words = [str(word).replace("{port}", str(port)) for word in command]
    engine = Process(words, stack.folder / f"engine-{port}.log", **NO_CALLS_HOME | environment)
    engine.url = f"http://127.0.0.1:{port}"
    engine.spawn()
    stack.cleanup.callback(kill_tree, engine)

    async def healthy():
        assert engine.alive, engine.log.read_text()[-3000:]
        with contextlib.suppress(aiohttp.ClientError):
            async with stack.session.get(f"{engine.url}/health") as reply:
                return reply.ok

    await until(healthy, patience)
    return engine


def kill_tree(engine):
    """transformers serve keeps its model in a child process."""
    children = psutil.Process(engine.process.pid).children(recursive=True) if engine.alive else []
    engine.kill()
    for child in children:
        with contextlib.suppress(psutil.NoSuchProcess):
            child.kill()
