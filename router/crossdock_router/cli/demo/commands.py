"""`crossdock demo`."""

import importlib.util
import json
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import click

from crossdock import Client, CrossdockError
from crossdock_router.cli import options
from crossdock_router.cli.batch.progress import wait_for
from crossdock_router.cli.demo.processes import FRAMEWORKS, Processes, running_processes
from crossdock_router.cli.output import note, print_json, print_table, say, seconds
from crossdock_router.cli.report import fetch_report
from crossdock_router.cli.sample_prompts import BULK_PROMPTS, CHAT_PROMPTS, EVAL_QUESTIONS

_BACKFILL_PATIENCE = 5.0


@click.command()
@click.option("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", show_default=True)
@click.option("--keep", is_flag=True, help="Leave everything running until Ctrl-C.")
@options.as_json
def demo(model: str, keep: bool, as_json: bool) -> None:
    """Start Redis, both workers and the router, and run chat beside an eval job."""
    needed = [*FRAMEWORKS.values(), "transformers"]
    if missing := [name for name in needed if importlib.util.find_spec(name) is None]:
        raise click.ClickException(
            f"The demo needs {', '.join(missing)}. Install Crossdock with the extras [torch,jax]."
        )
    _download(model)
    with (
        tempfile.TemporaryDirectory(prefix="crossdock-demo-") as folder,
        running_processes(Path(folder), usual_ports=keep) as processes,
    ):
        note(f"Starting a torch worker and a JAX worker with {model} ...")
        processes.start_workers(model)
        note("Starting Redis and the router ...")
        processes.start_router()
        try:
            with Client(processes.grpc) as client:
                outcome = _run_traffic(client, model)
        except CrossdockError as error:
            processes.check()
            raise click.ClickException(str(error)) from None
        if as_json:
            print_json(outcome | {"workers": processes.workers})
        else:
            _print_report(processes, outcome)
        if keep:
            _keep(processes)


def _download(model: str) -> None:
    """Once and with a progress bar, before both workers would want it."""
    from crossdock_backends.worker.download import fetch_model
    from crossdock_backends.worker.errors import WorkerError

    try:
        fetch_model(model)
    except WorkerError as error:
        raise click.ClickException(str(error)) from None


def _submit(client: Client, model: str, prompts: Iterable[str], **settings: Any) -> str:
    rows = "\n".join(json.dumps({"prompt": prompt}) for prompt in prompts).encode()
    return client.submit_job(rows, model=model, prompt_field="prompt", temperature=0, **settings).id


def _run_traffic(client: Client, model: str) -> dict[str, Any]:
    questions = [question for question, _ in EVAL_QUESTIONS]
    quiz = _submit(client, model, questions, max_tokens=24, eval=True, labels={"job": "quiz"})
    bulk = _submit(client, model, BULK_PROMPTS, max_tokens=48, labels={"job": "catalogue"})
    note(f"Queued an eval job of {len(questions)} lines and a bulk job of {len(BULK_PROMPTS)}.\n")
    chats = []
    for prompt in CHAT_PROMPTS:
        _wait_for_backfill(client)
        chats.append(_chat(client, model, prompt))
    jobs = [wait_for(client, job_id) for job_id in (quiz, bulk)]
    if failed := [job for job in jobs if job.completed < job.total]:
        error = next(r["error"] for r in client.results(failed[0].id) if r["error"])
        raise click.ClickException(f"{failed[0].failed} lines failed: {error['message']}")
    answers = [r["response"]["body"]["choices"][0]["message"] for r in client.results(quiz)]
    right = sum(
        word in answer["content"].lower()
        for (_, word), answer in zip(EVAL_QUESTIONS, answers, strict=True)
    )
    return {
        "chats": chats,
        "eval": {"lines": len(answers), "right": right, "pools": dict(jobs[0].lines_by_pool)},
        "report": fetch_report(client, 3600, ["label:job", "lane", "pool", "via", "device"]),
    }


def _wait_for_backfill(client: Client) -> None:
    """Chat is sent when job lines have filled its pool, which is the hard case."""
    give_up = time.monotonic() + _BACKFILL_PATIENCE
    while time.monotonic() < give_up:
        pool = client.list_pools()[0]
        if pool.running >= pool.capacity:
            return
        time.sleep(0.05)


def _chat(client: Client, model: str, prompt: str) -> dict[str, Any]:
    note(f"> {prompt}")
    started, first_token, text = time.monotonic(), None, ""
    for reply in client.stream_generate(prompt, model=model, max_tokens=24, temperature=0):
        first_token = first_token or time.monotonic() - started
        text += reply.text
        click.echo(reply.text.replace("\n", " "), nl=False, err=True)
    route = reply.route
    note(f"\n  [pool {route.pool} on {route.device}, first token in {seconds(first_token)}]\n")
    return {"text": text, "pool": route.pool, "first_token_seconds": first_token}


def _print_report(processes: Processes, outcome: dict[str, Any]) -> None:
    rows = [row | row["group"] for row in outcome["report"]["rows"]]
    work = sorted((row for row in rows if row["kind"] == "work"), key=lambda row: row["label:job"])
    say("\nRouting report\n")
    print_table(
        ["work", "lane", "pool", "worker", "ran on", "requests", "tokens", "first token"],
        (
            (
                {"": "chat", "quiz": "eval job", "catalogue": "bulk job"}[row["label:job"]],
                row["lane"],
                row["pool"] + (" (backfill)" if row["via"] == "backfill" else ""),
                FRAMEWORKS[row["pool"]],
                row["device"],
                row["requests"],
                row["prompt_tokens"] + row["completion_tokens"],
                seconds(row["mean_first_token_seconds"]),
            )
            for row in work
        ),
    )
    preempted = sum(row["requests"] for row in rows if row["kind"] == "preempted")
    quiz = outcome["eval"]
    say(f"\nBackfill gave way to chat {preempted} times; the preempted lines ran again.")
    say(f"The eval stayed on {', '.join(quiz['pools'])}: {quiz['right']}/{quiz['lines']} right.")
    for pool, worker in processes.workers.items():
        if worker["device"] != pool:
            device = worker["device"].upper()
            say(f"No {pool.upper()} was found, so the pool named {pool} ran on the {device}.")


def _keep(processes: Processes) -> None:
    note(
        f"\nStill running; Ctrl-C stops everything.\n"
        f"  Dashboard   http://{processes.http}/\n"
        f"  OpenAI URL  http://{processes.http}/v1\n"
        f"  Policy      {processes.policy_file} (it reloads when edited; its prices are examples)\n"
        f'  Try         crossdock chat "Hello" --server {processes.grpc}'
    )
    while True:
        processes.check()
        time.sleep(1)
