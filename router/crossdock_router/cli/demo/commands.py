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

_BACKFILL_TIMEOUT_SECONDS = 5.0
_HEAD_START = 0.5
_BULK_TOKENS = 40
_PIECES_BEFORE_KILL = 12
_DUE_LINES = 4
_WORK = {
    "": "chat",
    "quiz": "eval job",
    "catalogue": "bulk job",
    "kill": "killed answer",
    "due": "job on spot",
}


@click.command()
@click.option("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", show_default=True)
@click.option("--keep", is_flag=True, help="Leave everything running until Ctrl-C.")
@options.as_json
def demo(model: str, keep: bool, as_json: bool) -> None:
    """Start Redis, both workers and the router, run chat beside jobs, and reclaim a worker."""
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
                outcome = _run_traffic(client, processes, model)
        except CrossdockError as error:
            processes.check()
            raise click.ClickException(str(error)) from None
        if as_json:
            print_json(outcome | {"workers": processes.workers})
        else:
            _print_report(processes, outcome)
        if keep:
            note("\nStarting the killed worker again ...")
            processes.start_workers(model)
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


def _run_traffic(client: Client, processes: Processes, model: str) -> dict[str, Any]:
    questions = [question for question, _ in EVAL_QUESTIONS]
    quiz = _submit(client, model, questions, max_tokens=24, eval=True, labels={"job": "quiz"})
    bulk = _submit(
        client, model, BULK_PROMPTS, max_tokens=_BULK_TOKENS, labels={"job": "catalogue"}
    )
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
    lines = list(client.results(bulk))
    _rent_the_pools(client, processes)
    return {
        "chats": chats,
        "bulk": {
            key: sum(r["crossdock"][key] for r in lines) for key in ("preemptions", "resumes")
        },
        "kill": _reclaim_in_mid_answer(client, processes, model, lines),
        "eval": {"lines": len(answers), "right": right, "pools": dict(jobs[0].lines_by_pool)},
        "report": fetch_report(client, 3600, ["label:job", "lane", "pool", "via", "device"]),
    }


def _wait_for_backfill(client: Client) -> None:
    """Chat is sent when job lines have filled its pool, which is the hard case."""
    give_up = time.monotonic() + _BACKFILL_TIMEOUT_SECONDS
    while time.monotonic() < give_up:
        pool = client.list_pools()[0]
        if pool.running >= pool.capacity:
            time.sleep(_HEAD_START)  # so that the lines have something to lose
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


def _rent_the_pools(client: Client, processes: Processes) -> None:
    note("\nEditing the policy: pool tpu is now spot capacity, and pool gpu is rented on demand.")
    processes.write_policy("on_demand", "spot")
    while not any(pool.billing == "spot" for pool in client.list_pools()):
        processes.check()
        time.sleep(0.1)


def _start_due_job(client: Client, model: str, lines: list[dict[str, Any]]) -> str:
    """Submits a job that pool gpu alone could finish in time, and waits until its lines run."""
    slowest = max(line["crossdock"]["slot_seconds"] for line in lines)
    deadline = max(30, round(slowest * _DUE_LINES * 4))
    prompts, labels = BULK_PROMPTS[:_DUE_LINES], {"job": "due"}
    job = _submit(
        client, model, prompts, max_tokens=2 * _BULK_TOKENS, deadline=deadline, labels=labels
    )
    note(f"Queued a job of {_DUE_LINES} lines that is due in {deadline} s.")
    while not (any(pool.running for pool in client.list_pools()) or client.get_job(job).ended):
        time.sleep(0.02)
    return job


def _reclaim_in_mid_answer(
    client: Client, processes: Processes, model: str, lines: list[dict[str, Any]]
) -> dict[str, Any]:
    """Asks again what a line of the bulk job has answered in one piece, and compares the two."""
    prompt, line = min(
        zip(BULK_PROMPTS, lines, strict=True),
        key=lambda pair: (pair[1]["crossdock"]["resumes"], -_whole(pair[1])[2]),
    )
    due = _start_due_job(client, model, lines)
    note(f"\n> {prompt}")
    pieces: list[str] = []
    first_pool, killed = "", False
    # The batch lane may use both pools.
    for reply in client.stream_generate(
        prompt,
        model=model,
        lane="batch",
        max_tokens=_BULK_TOKENS,
        temperature=0,
        labels={"job": "kill"},
    ):
        first_pool = first_pool or reply.route.pool
        pieces.append(reply.text)
        click.echo(reply.text.replace("\n", " "), nl=False, err=True)
        if len(pieces) == _PIECES_BEFORE_KILL:
            processes.kill_worker(first_pool)
            killed = True
            mark = click.style(
                f" [reclaimed: kill -9 the {FRAMEWORKS[first_pool]} worker]", fg="red"
            )
            click.echo(mark, nl=False, err=True)
    last_pool, text, usage = reply.route.pool, "".join(pieces), reply.usage
    note(f"\n  [began on pool {first_pool}, ended on pool {last_pool}]")
    job = wait_for(client, due)
    return {
        "due_job": {
            "status": job.status,
            "resumes": sum(each["crossdock"]["resumes"] for each in client.results(due)),
            "spare_seconds": job.deadline_at - time.time(),
        },
        "text": text,
        "unbroken_text": _whole(line)[0],
        "pools": [first_pool, last_pool],
        "resumed": killed and last_pool != first_pool,
        "same_as_unbroken": (text, usage.prompt_tokens, usage.completion_tokens) == _whole(line),
    }


def _whole(line: dict[str, Any]) -> tuple[str, int, int]:
    body = line["response"]["body"]
    text, usage = body["choices"][0]["message"]["content"], body["usage"]
    return text, usage["prompt_tokens"], usage["completion_tokens"]


def _print_report(processes: Processes, outcome: dict[str, Any]) -> None:
    rows = [row | row["group"] for row in outcome["report"]["rows"]]
    work = sorted((row for row in rows if row["kind"] == "work"), key=lambda row: row["label:job"])
    say("\nRouting report\n")
    print_table(
        ["work", "lane", "pool", "worker", "ran on", "requests", "tokens", "first token"],
        (
            (
                _WORK[row["label:job"]],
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
    bulk, quiz = outcome["bulk"], outcome["eval"]
    reread, lost = (
        sum(row[field] for row in rows if (row["kind"], row["label:job"]) == (kind, "catalogue"))
        for kind, field in (("reread", "prompt_tokens"), ("preempted", "completion_tokens"))
    )
    say(
        f"\nSlots that backfill gave to chat: {bulk['preemptions']}. Partial answers that went on: "
        f"{bulk['resumes']}, with {reread} tokens reread and {lost} thrown away."
    )
    say(f"The eval stayed on {', '.join(quiz['pools'])}: {quiz['right']}/{quiz['lines']} right.")
    say(_about_kill(outcome["kill"]))
    due = outcome["kill"]["due_job"]
    say(
        f"The job on spot capacity {due['status']} with {due['spare_seconds']:.0f} s to spare, "
        f"and {due['resumes']} of its answers went on from where the reclaim cut them."
    )
    for pool, worker in processes.workers.items():
        if worker["device"] != pool:
            device = worker["device"].upper()
            say(f"No {pool.upper()} was found, so the pool named {pool} ran on the {device}.")


def _about_kill(kill: dict[str, Any]) -> str:
    if not kill["resumed"]:
        return "The last answer ended before its worker could be killed."
    first, last = (FRAMEWORKS[pool] for pool in kill["pools"])
    said = f"The {first} worker was reclaimed in mid-answer, and the {last} worker finished it.\n"
    if kill["same_as_unbroken"]:
        return said + "Its text and usage equal those of the same request, unbroken."
    return said + (
        "It differs from the same request, unbroken, as rounding in 16 bits can cause:\n"
        f"  resumed   {kill['text']!r}\n  unbroken  {kill['unbroken_text']!r}"
    )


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
