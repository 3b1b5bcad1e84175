import json

import pytest

from outside.records import calls_by_route
from support.real_engines import MODEL, start_engine, transformers_command, worker_command
from support.stack import collect, policy, pool

pytestmark = [pytest.mark.full, pytest.mark.timeout(1800)]

TASK = """
from inspect_ai import Task, task
from inspect_ai.dataset import Sample, json_dataset
from inspect_ai.scorer import match

@task
def sums():
    def sample(row):
        return Sample(input=row["question"], target=row["answer"].split("#### ")[-1])

    return Task(json_dataset("questions.jsonl", sample), scorer=match(numeric=True))
"""


@pytest.fixture
def inspect_eval(run_tool, questions, tmp_path):
    """Runs the task, and gives each sample's answer."""
    (tmp_path / "sums.py").write_text(TASK)
    (tmp_path / "batch.yaml").write_text("send_delay: 2\ntick: 1")

    async def run(front, *options):
        inspect = ("inspect", "-m", "inspect_ai._cli.main")
        logs = tmp_path / f"logs-{len(list(tmp_path.glob('logs-*')))}"
        await run_tool(
            *(*inspect, "eval", "sums.py", "--model", f"openai/{MODEL}", *options),
            *("--max-tokens", 32, "--temperature", 0, "--max-retries", 0, "--display", "none"),
            *("--log-dir", logs, "--log-format", "json"),
            OPENAI_BASE_URL=f"{front.url}/v1",
            OPENAI_API_KEY="none",
            XDG_DATA_HOME=str(tmp_path / "data"),
        )
        log = json.loads(next(logs.glob("*.json")).read_text())
        assert log["status"] == "success", log.get("error")
        assert log["results"]["completed_samples"] == len(questions.read_text().splitlines())
        return {sample["id"]: sample["output"]["completion"] for sample in log["samples"]}

    return run


@pytest.mark.parametrize("route", ["chat", "responses as chat", "responses"])
async def test_an_eval_gives_the_same_answers_with_and_without_batch(stack, route, inspect_eval):
    if route != "responses":
        command, dialect = worker_command("torch", "--threads=1"), "crossdock"
    else:
        command, dialect = transformers_command(), "transformers"
    engine = pool(await start_engine(stack, command, OMP_NUM_THREADS="1"), engine=dialect)
    front = await stack.router(policy(engine, engine, batch={"backfill": ["gpu"]}))
    options = ("-M", "responses_api=false") if route == "chat" else ()

    direct = await inspect_eval(front, *options)
    assert all(direct.values())
    assert (await calls_by_route(front))["batch", "signal:eval", "tpu", "ok"] == len(direct)

    # With --batch, inspect-ai sends nothing that would mark an eval.
    options += ("--batch", "batch.yaml", "--extra-headers", '{"x-crossdock-eval": "true"}')
    assert await inspect_eval(front, *options) == direct
    jobs = await collect(front.client.list_jobs())
    assert sum(job.completed for job in jobs) == len(direct)
    assert {(job.eval, job.pool) for job in jobs} == {(True, "tpu")}
