"""The `crossdock worker` command, as a process."""

import asyncio
import json
import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import asynccontextmanager

import aiohttp
import pytest

from backends.worker.serving import events

OTHER = {"torch": "jax", "jax": "torch"}
LONG = {"model": "m", "prompt": "a secret", "max_tokens": 300, "n": 8, "ignore_eos": True}


@asynccontextmanager
async def command(framework, model, *options, without=None, env=None):
    # None in sys.modules makes a package look as if it were not installed.
    script = (
        f"import sys; sys.modules[{without or OTHER[framework]!r}] = None;"
        "from crossdock_router.cli.main import main; main()"
    )
    process = await asyncio.create_subprocess_exec(
        *[sys.executable, "-c", script, "worker", "--framework", framework, "--model", str(model)],
        *["--http=127.0.0.1:0", "--served-name=m", "--max-batch=2", "--step-tokens=4"],
        *["--device=cpu", "--threads=1", *options],
        stderr=asyncio.subprocess.PIPE,
        env=os.environ | (env or {}),
    )
    try:
        yield process
    finally:
        if process.returncode is None:
            process.kill()
        await process.wait()


async def logged(process, event: str) -> dict:
    lines = []
    async for line in process.stderr:
        lines.append(line.decode())
        if f'"event": "{event}"' in lines[-1]:
            return json.loads(line)
    raise AssertionError(f"no '{event}' in:\n{''.join(lines)}")


async def client_of(process) -> aiohttp.ClientSession:
    address = (await logged(process, "loading"))["http"]
    return aiohttp.ClientSession(f"http://{address}")


async def ending(process) -> tuple[int, str]:
    log = (await process.stderr.read()).decode()
    assert "Traceback" not in log
    assert "secret" not in log
    return await process.wait(), log


async def test_torch_serves_without_jax_and_sigterm_lets_a_stream_finish(tiny):
    async with command("torch", tiny("llama")) as process, await client_of(process) as http:
        await logged(process, "ready")
        stream = await http.post("/v1/completions", json=LONG | {"stream": True})
        process.send_signal(signal.SIGTERM)
        await logged(process, "draining")
        assert (await http.get("/health")).status == 503
        assert (await events(stream))[-1] == "[DONE]"
        assert (await ending(process))[0] == 0


@pytest.mark.full
async def test_jax_serves_without_torch_caches_on_disk_and_sigint_ends_a_stream(tiny, tmp_path):
    env = {"XDG_CACHE_HOME": str(tmp_path), "JAX_COMPILATION_CACHE_DIR": ""}
    async with command("jax", tiny("llama"), env=env) as process, await client_of(process) as http:
        assert (await logged(process, "ready"))["device"] == "cpu"
        assert any((tmp_path / "crossdock/jax").iterdir())
        chat = {"model": "m", "messages": [{"role": "user", "content": "hi"}], "max_tokens": 2}
        assert (await http.post("/v1/chat/completions", json=chat)).status == 200
        stream = await http.post("/v1/completions", json=LONG | {"stream": True, "n": 64})
        process.send_signal(signal.SIGINT)
        assert "shutting down" in (await events(stream))[-1]["error"]["message"]
        assert (await ending(process))[0] == 0


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
async def test_a_signal_while_loading_ends_the_worker_cleanly(tiny, number):
    async with command("torch", tiny("llama")) as process, await client_of(process) as http:
        assert (await http.get("/health")).status == 503
        process.send_signal(number)
        status, log = await ending(process)
    assert (status, '"ready"' in log) == (0, False)


async def test_a_port_in_use_is_reported_before_the_model_is_looked_for():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        async with command("torch", "/absent", "--http", address) as process:
            status, log = await ending(process)
    assert (status, log.count("\n")) == (1, 1)
    assert f"Cannot listen on {address}: Address already in use" in log


async def test_a_spoilt_checkpoint_gets_one_message(tmp_path):
    for name in ("config.json", "model.safetensors", "tokenizer.json"):
        (tmp_path / name).write_text("{")
    async with command("jax", tmp_path) as process:
        status, log = await ending(process)
    assert status == 1
    assert re.match(r"Error: transformers cannot read .*config\.json", log.splitlines()[-1])


async def test_a_missing_extra_says_what_to_install():
    async with command("jax", "any", without="jax") as process:
        status, log = await ending(process)
    assert status == 1
    assert "pip install '.[jax]'" in log


@pytest.mark.parametrize("option", ["--http=localhost", "--device=npu", "--max-batch=0"])
async def test_a_bad_option_is_named(option):
    async with command("torch", "any", option) as process:
        status, log = await ending(process)
    assert status == 2
    assert option.partition("=")[0] in log


def test_the_port_does_not_wait_for_transformers_to_be_imported():
    program = "import sys, crossdock_backends.worker.serve; print('transformers' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"
