import signal
import subprocess

import psutil
import pytest

from backends.worker.tiny_models import save_tiny
from support.stack import CROSSDOCK, run_cli
from support.waiting import until


@pytest.mark.full
@pytest.mark.timeout(900)
async def test_chat_preempts_backfill_the_eval_stays_put_and_an_answer_outlives_its_worker():
    outcome = (await run_cli("demo", "--json")).json
    assert {chat["pool"] for chat in outcome["chats"]} == {"gpu"}
    assert outcome["eval"]["pools"] == {"tpu": outcome["eval"]["lines"]}
    bulk, kill, rows = outcome["bulk"], outcome["kill"], outcome["report"]["rows"]
    booked = [row for row in rows if row["group"]["label:job"] == "catalogue"]
    stops = sum(row["requests"] for row in booked if row["kind"] in ("preempted", "reread"))
    assert stops >= bulk["preemptions"] > 0
    assert (kill["pools"], kill["text"]) == (["tpu", "gpu"], kill["unbroken_text"])
    assert kill["resumed"] and kill["same_as_unbroken"]
    due = kill["due_job"]
    assert due["status"] == "completed" and due["spare_seconds"] > 0 < due["resumes"]
    ours = [row for row in rows if (row["group"]["label:job"], row["kind"]) == ("kill", "work")]
    assert {row["group"]["pool"] for row in ours if row["completion_tokens"]} == {"tpu", "gpu"}


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
async def test_no_child_outlives_the_demo(number, tmp_path):
    save_tiny("llama", tmp_path)
    with psutil.Popen([*CROSSDOCK, "demo", "--model", tmp_path], stderr=subprocess.PIPE) as demo:
        try:
            await until(lambda: len(demo.children()) >= 2 or demo.poll() is not None, 240)
            children = demo.children(recursive=True)
        finally:
            demo.send_signal(number)
        said = demo.communicate()[1].decode()
    assert len(children) >= 2 and "Traceback" not in said, said
    await until(lambda: not any(map(is_alive, children)))


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
