import json

from support.stack import job_file, run_cli, text_of
from support.waiting import free_port


async def test_submit_prints_the_id_alone_and_results_follow_the_input(front, tmp_path):
    path = tmp_path / "job.jsonl"
    path.write_bytes(job_file(["one", "reject", "thrée"], model="gpt-4o"))
    submitted = await front.cli("batch", "submit", path, "--model", "parrot", "--wait")
    job_id = submitted.out.strip()
    assert (submitted.code, submitted.out) == (0, f"{job_id}\n")
    assert "2 succeeded, 1 failed" in submitted.err
    status = (await front.cli("batch", "status", job_id, "--json")).json
    assert (status["object"], status["request_counts"]["failed"]) == ("batch", 1)
    results = [
        json.loads(line) for line in (await front.cli("batch", "results", job_id)).out.splitlines()
    ]
    assert [bool(result["error"]) for result in results] == [False, True, False]
    assert text_of(results[2]) == "thrée"
    assert job_id in (await run_cli("batch", "--server", front.grpc, "list")).out
    again = await front.cli("batch", "retry", job_id, "--wait")
    assert again.code == 1 and "0 succeeded, 1 failed" in again.err


async def test_a_csv_on_standard_input_ends_in_an_output_file(front, tmp_path):
    out = tmp_path / "out.jsonl"
    flags = (
        "--model",
        "parrot",
        "--template",
        "Q: {question}",
        "--id-field",
        "id",
        "--output",
        out,
    )
    done = await front.cli(
        "batch", "submit", "-", *flags, stdin=b"id;question\r\nx;why, though\r\n"
    )
    assert done.code == 0
    result = json.loads(out.read_text())
    assert (result["custom_id"], text_of(result)) == ("x", "Q: why, though")


async def test_on_call_commands_change_a_job_and_show_labels_as_text(front):
    job = await front.client.submit_job(job_file(["hold"]), labels={"x": "[bold]\x1b[2J"})
    paused = await front.cli("batch", "pause", job.id)
    assert "in_progress, paused" in paused.out and "x=[bold]\\x1b[2J" in paused.out
    assert not (await front.cli("batch", "resume", job.id, "--json")).json["crossdock"]["paused"]
    updated = (await front.cli("batch", "update", job.id, "--deadline", "48h", "--json")).json
    assert updated["expires_at"] - updated["created_at"] >= 48 * 3600
    assert "cancel" in (await front.cli("batch", "cancel", job.id)).out
    assert (await front.cli("batch", "status", job.id, "--wait")).code == 1


async def test_a_dry_run_needs_no_router():
    nowhere = {"CROSSDOCK_SERVER": f"127.0.0.1:{free_port()}"}
    check = ("batch", "submit", "-", "--dry-run", "--json")
    found = (await run_cli(*check, stdin=job_file(["x" * 400] * 2), **nowhere)).json
    assert (found["lines"], found["models"]) == (2, ["parrot"])
    assert 200 <= found["estimated_prompt_tokens"] <= 220
    bad = await run_cli(*check, stdin=job_file(["a"]) + b"{", **nowhere)
    assert bad.code == 1 and "line 2: not valid JSON" in bad.err


async def test_mistakes_get_one_message_before_anything_runs(front, tpu, tmp_path):
    path = tmp_path / "job.jsonl"
    path.write_bytes(job_file(["hi"]))
    for arguments, cause in (
        (("submit", tmp_path / "none.jsonl"), "does not exist"),
        (("submit", path, "--output", path), "would overwrite"),
        (("submit", path, "--output", tmp_path / "no" / "out"), "folder is missing"),
        (("submit", path, "--deadline", "soon"), "--deadline"),
        (("submit", path, "--model", "gpt-9"), "parrot"),
        (("submit", path, "--pool", "gpu"), "tpu"),
        (("status", "batch_nope"), "no job"),
        (("list", "--server", f"127.0.0.1:{free_port()}"), "Cannot reach the router"),
    ):
        failed = await front.cli("batch", *arguments)
        assert (failed.code != 0, failed.out) == (True, ""), arguments
        assert cause in failed.err
    assert tpu.seen == []
