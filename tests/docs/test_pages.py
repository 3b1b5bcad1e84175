"""Runs the commands and programs of the manual, as they are written there."""

import asyncio
import json
import os
import re
import signal
import sys
from pathlib import Path

import pandas
import pytest
import yaml

from crossdock_policies.policy.load import load_policy
from support.engine import MODEL
from support.real_engines import start_engine, worker_command
from support.receiver import SECRET
from support.stack import Process, policy, pool
from support.tools import tool
from support.waiting import free_port, until

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    found = re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    assert found
    return found


async def run(command, folder, **variables):
    """Returns all that it printed. What it left running is stopped."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    with (folder / "printed").open("wb") as printed:
        process = await asyncio.create_subprocess_exec(
            *command,
            cwd=folder,
            env=os.environ | {"PATH": path, "MODEL": MODEL} | variables,
            stdout=printed,
            stderr=printed,
            start_new_session=True,
        )
    try:
        await until(lambda: process.returncode is not None, 200)
    finally:
        if process.returncode is None:
            os.killpg(process.pid, signal.SIGTERM)
    text = (folder / "printed").read_text()
    assert process.returncode == 0, text
    return text


async def shell(page, folder, **variables):
    stop_the_router = "trap 'for job in $(jobs -p); do kill $job; done; wait' EXIT\n"
    script = stop_the_router + "".join(blocks(page, "sh"))
    return await run(["bash", "-euc", script], folder, **variables)


async def python(program, front, folder):
    variables = {"OPENAI_BASE_URL": f"{front.url}/v1", "OPENAI_API_KEY": "none"}
    return await run(
        [sys.executable, "-c", program], folder, CROSSDOCK_SERVER=front.grpc, **variables
    )


async def shell_with_own_router(page, engine, tpu, tmp_path):
    grpc = f"127.0.0.1:{free_port()}"
    return await shell(
        page,
        tmp_path,
        GPU_URL=engine.url,
        TPU_URL=tpu.url,
        CROSSDOCK_GRPC=grpc,
        CROSSDOCK_SERVER=grpc,
        CROSSDOCK_HTTP=f"127.0.0.1:{free_port()}",
        CROSSDOCK_STATE_DIR=str(tmp_path / "state"),
    )


@pytest.mark.full
async def test_the_operators_guide_goes_from_two_urls_to_a_full_move(engine, tpu, tmp_path):
    printed = await shell_with_own_router("operating.md", engine, tpu, tmp_path)
    on_gpu, on_tpu = ([s.prompt for s in e.seen if "logprobs" not in s.body] for e in (engine, tpu))
    assert on_gpu == ["Name a port.", "Sum up the week."]
    assert on_tpu == ["Sum up the week.", "Name a ship."]
    assert "canary changes from {pool: tpu, share: 5%} to none" in printed
    for said in ("1 of 2 recent calls would move", "guards it until", "Version 3 is live"):
        assert said in printed


async def test_the_tenants_guide_bills_the_tenant_that_called(engine, tpu, tmp_path):
    printed = await shell_with_own_router("tenants.md", engine, tpu, tmp_path)
    assert re.search(r"^search +work +1 .*\$", printed, re.MULTILINE), printed


async def test_the_git_guide_checks_and_applies_a_change(front, tmp_path):
    commit = "git -c user.name=a -c user.email=a@example.com commit -qam 'Let reports wait'"
    rule = """classify: [{name: reports, when: 'labels.team == "reports"', lane: batch}]\n"""
    clone = tmp_path / "clone"
    clone.mkdir()
    (clone / "policy.yaml").write_text(before := front.policy_file.read_text())
    base = f"git init -q && git add policy.yaml && {commit} && git branch origin/main"
    await run(["bash", "-c", base], clone)
    (clone / "policy.yaml").write_text(before + rule)
    await run(["bash", "-c", commit], clone)
    printed = await shell("policy-in-git.md", clone, CROSSDOCK_SERVER=front.grpc)
    assert "Rule reports is new" in printed and "Version 2 is live" in printed
    assert "Let reports wait" in printed


async def test_the_eval_guide_compares_two_pools(stack, engine, tpu, tmp_path):
    front = await stack.router(policy(engine, tpu, batch={"backfill": ["gpu"]}))
    (tmp_path / "questions.csv").write_text("question,expected\nOslo,Oslo\nBergen,Rome\n")
    printed = await shell("evals.md", tmp_path, CROSSDOCK_SERVER=front.grpc)
    assert "gpu accuracy: 0.5\ntpu accuracy: 0.5\nanswers that differ: 0" in printed


async def test_the_nightly_guide_runs_for_two_nights(stack, engine, tmp_path, monkeypatch):
    port, (entry,) = free_port(), blocks("nightly.md", "yaml")
    tenants = yaml.safe_load(entry.replace("reports.internal:8400", f"127.0.0.1:{port}"))
    for name, value in (("REVIEWS_KEY", "key"), ("REVIEWS_WEBHOOK_SECRET", SECRET)):
        monkeypatch.setenv(name, value)
    front = await stack.router(policy(engine, **tenants))
    variables = {"CROSSDOCK_SERVER": front.grpc, "CROSSDOCK_API_KEY": "key"}
    monkeypatch.chdir(tmp_path)
    own = {"OPENAI_WEBHOOK_SECRET": SECRET, "HOST": "127.0.0.1", "PORT": str(port)}
    command = [sys.executable, "-c", *blocks("nightly.md", "python")]
    receiver = Process(command, tmp_path / "events", **variables, **own)
    receiver.spawn()
    stack.cleanup.callback(receiver.kill)
    await receiver.listening(port)
    line = blocks("nightly.md", "cron")[0].split(maxsplit=5)[5]
    for rows in (12, 32):
        reviews = [f"review {number}" for number in reversed(range(rows))]
        (tmp_path / "reviews.csv").write_text("\n".join(["review", *reviews]))
        job_id = re.search(r"batch_\w+", await run(["sh", "-c", line], tmp_path, **variables))[0]
        await until(lambda id_=job_id: f"batch.completed {id_}" in receiver.log.read_text(), 60)
        assert list(pandas.read_parquet(f"{job_id}.parquet")["answer"]) == reviews
        assert len(engine.seen) == rows


@pytest.mark.full
async def test_the_rollouts_guide_samples_from_a_real_worker(stack, tmp_path):
    from backends.worker.tiny_models import save_tiny

    save_tiny("llama", tmp_path / "model")
    flags = f"--model={tmp_path / 'model'}", f"--served-name={MODEL}", "--threads=1"
    worker = await start_engine(stack, worker_command("torch", *flags))
    front = await stack.router(policy(pool(worker.url, engine="crossdock", revision="step-1")))
    assert await python(*blocks("rollouts.md", "python"), front, tmp_path) == "8 samples\n"


async def test_the_grpc_guide_calls_with_grpcurl(front, tmp_path):
    path = f"{Path(await tool('grpcurl')).parent}{os.pathsep}{os.environ['PATH']}"
    variables = {"CROSSDOCK_SERVER": front.grpc, "CROSSDOCK_API_KEY": "none", "PATH": path}
    printed = await shell("grpc.md", tmp_path, **variables)
    assert "rpc StreamGenerate" in printed and '"finish_reason": "stop"' in printed


@pytest.mark.full
async def test_the_grpc_guide_calls_from_node(front, tmp_path):
    (tmp_path / "protos").symlink_to(ROOT / "protos")
    (tmp_path / "call.js").write_text(*blocks("grpc.md", "js"))
    await run(["npm", "install", "@grpc/grpc-js", "@grpc/proto-loader"], tmp_path)
    variables = {"CROSSDOCK_SERVER": front.grpc, "CROSSDOCK_API_KEY": "none"}
    assert await run(["node", "call.js"], tmp_path, **variables) == "Name a port."


async def test_the_job_examples_run(front, tpu, tmp_path):
    async def obeys_the_schema(request, body):
        if shape := body.get("response_format"):
            is_object = "properties" in shape["json_schema"]["schema"]
            text = json.dumps({"label": "positive"} if is_object else "positive")
            return await tpu.answer(request, body | {"messages": [{"content": text}]})
        return None

    tpu.script = obeys_the_schema
    reviews = pandas.DataFrame({"id": ["007", "8", "9"], "review": ["Good.", "Bad.", "Fine."]})
    reviews.to_excel(tmp_path / "reviews.xlsx", index=False)
    await shell("jobs.md", tmp_path, CROSSDOCK_SERVER=front.grpc)
    results = map(json.loads, (tmp_path / "results.jsonl").read_text().splitlines())
    assert [result["response"]["status_code"] for result in results] == [200] * 3
    labels = pandas.read_csv(tmp_path / "labels.csv", dtype=str)
    assert labels[["id", "review"]].equals(reviews) and set(labels["label"]) == {"positive"}
    with_frame, with_sdk = blocks("jobs.md", "python")
    assert (await python(with_frame, front, tmp_path)).count(" positive\n") == 3
    assert "Name a port." in await python(with_sdk, front, tmp_path)


async def test_the_client_examples_run(front, tmp_path):
    over_http, as_anthropic, over_grpc = blocks("api.md", "python")
    assert await python(over_http, front, tmp_path) == "Name a port. batch\n"
    assert await python(as_anthropic, front, tmp_path) == "Name a port. 3\n"
    printed = await python(over_grpc, front, tmp_path)
    assert printed == "Name a port.\n3 tokens from pool gpu\n1 200\n2 200\n"
    printed = await python(*blocks("grpc.md", "python"), front, tmp_path)
    assert (printed.count("Name a port."), printed.splitlines()[-1]) == (2, "11 12 13")


def test_the_gateway_guides_policies_are_valid():
    llm_d, dynamo = (load_policy(text, "gateways.md") for text in blocks("gateways.md", "yaml"))
    assert llm_d.pools["llm-d"].headers["batch"] == {"x-llm-d-inference-objective": "bulk"}
    assert dynamo.pools["dynamo"].body["batch"] == {"nvext": {"agent_hints": {"priority": 0}}}


def test_every_error_code_is_explained():
    from crossdock_router.errors import STATUSES

    page = (ROOT / "docs" / "api.md").read_text()
    for code, status in STATUSES.items():
        assert re.search(rf"`{code}`.*\| {status.http} \| `{status.grpc}`", page), code


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
            assert anchor in anchors, target
