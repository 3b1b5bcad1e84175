import json
import signal
import socket
import subprocess
import sys

import psutil
import pytest

from support.stack import chat, job_file, policy, run_cli
from support.waiting import free_port


@pytest.mark.parametrize("flag", ["--grpc", "--http"])
async def test_a_port_in_use_is_one_clear_message(stack, engine, tmp_path, flag):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        failed = await run_cli(
            *("serve", flag, address),
            CROSSDOCK_POLICY=str(stack.write_policy(policy(engine))),
            CROSSDOCK_STATE_DIR=str(tmp_path / "state"),
            CROSSDOCK_GRPC=f"127.0.0.1:{free_port()}",
            CROSSDOCK_HTTP=f"127.0.0.1:{free_port()}",
        )
    assert failed.code == 1
    assert failed.err == (
        f"Error: Cannot listen on {address}: Address already in use. "
        f"Choose another address with {flag}.\n"
    )
    assert not (tmp_path / "state" / "redis").exists()


@pytest.mark.full
async def test_bad_settings_each_get_one_clear_message(stack, engine, tmp_path):
    (tmp_path / "bad.yaml").write_text("version: 1\npools: 5\n")
    usual = ("--policy", stack.write_policy(policy(engine)), "--state-dir", tmp_path / "state")
    usual += ("--grpc", "127.0.0.1:0", "--http", "127.0.0.1:0")
    for flags, cause in (
        (("--policy", tmp_path / "none.yaml"), "No such file"),
        (("--policy", tmp_path / "bad.yaml"), "bad.yaml:2:"),
        (("--redis", "localhost:6379"), "redis://HOST:PORT"),
        (("--blobs", "ftp://127.0.0.1/x"), "as the blob store"),
        (("--tls-cert", tmp_path / "bad.yaml"), "--tls-key"),
        (("--http", "http://localhost"), "HOST:PORT"),
    ):
        failed = await run_cli("serve", *usual, *flags)
        assert failed.code != 0 and cause in failed.err, failed.err


async def test_ctrl_c_leaves_no_child_and_the_logs_hold_no_prompt_or_key(stack, engine):
    tenants = {"a": {"key_env": "KEY", "admin": True}}
    front = await stack.router_process(
        policy(engine, tenants=tenants), "--log-level", "debug", KEY="sk-hidden"
    )
    key = {"authorization": "Bearer sk-hidden", "x_request_id": "mine"}
    assert (await front.post(chat("private words"), **key)).status == 200
    assert (await front.post(chat("reject private words"), **key)).status == 400
    await front.client_for("sk-hidden").submit_job(job_file(["hold private words"]))
    children = psutil.Process(front.process.process.pid).children(recursive=True)
    assert children
    assert await front.process.stop(signal.SIGINT) == 0
    assert not any(child.is_running() for child in children)
    text = front.process.log.read_text()
    calls = [entry for entry in map(json.loads, text.splitlines()) if entry["event"] == "call"]
    assert [(c["request_id"], c["outcome"]) for c in calls] == [
        ("mine", "ok"),
        ("mine", "invalid_request"),
    ]
    assert "private" not in text and "sk-hidden" not in text


def test_a_router_imports_no_framework():
    code = "import sys, crossdock_router.app; print({'torch', 'jax'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
