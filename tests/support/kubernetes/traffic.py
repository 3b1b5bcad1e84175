"""Chat and jobs for a cluster's routers. Every answer is checked against the right text."""

import asyncio
import contextlib
import itertools
import json
from dataclasses import dataclass, field

from support.stack import collect, job_file, text_of
from support.waiting import until
from support.writer import answer_to

_CALLERS = 4


@dataclass
class Tally:
    right: int = 0
    failures: list[str] = field(default_factory=list)

    def add(self, question, answer):
        if answer == answer_to(question):
            self.right += 1
        else:
            self.failures.append(f"{question}: {answer!r:.300}")

    def __str__(self):
        return f"{len(self.failures)} of {self.right + len(self.failures):,} failed"


async def ask_over_http(front, model, question):
    messages = [{"role": "user", "content": question}]
    stream = await front.openai.chat.completions.create(model=model, messages=messages, stream=True)
    return "".join([c.delta.content or "" async for chunk in stream for c in chunk.choices])


async def ask_over_grpc(front, model, question):
    replies = await collect(front.client.stream_generate(question, model=model))
    return "".join(reply.text for reply in replies)


@contextlib.asynccontextmanager
async def chatting(cluster, model):
    """Callers stream one answer after another, each from any ready router. None retries."""
    tally, numbers, is_over = Tally(), itertools.count(), asyncio.Event()

    async def caller(ask):
        while not is_over.is_set():
            question = f"write 40 chat {next(numbers)}"
            try:
                async with asyncio.timeout(60):
                    tally.add(question, await ask(cluster.front, model, question))
            except Exception as error:
                tally.failures.append(repr(error))
                await asyncio.sleep(0.1)

    ways = itertools.islice(itertools.cycle((ask_over_http, ask_over_grpc)), _CALLERS)
    callers = asyncio.gather(*map(caller, ways))
    try:
        await until(lambda: tally.right or tally.failures, 70)
        yield tally
    finally:
        is_over.set()
        await callers


class Job:
    """A job whose lines each ask for a number of words, which is also their tokens."""

    def __init__(self, cluster, model, lengths):
        self._cluster, self._model = cluster, model
        self._questions = [f"write {words} line {n}" for n, words in enumerate(lengths)]

    async def submit(self, **options):
        lines = job_file(self._questions, model=self._model)
        self.id = (await self._cluster.front.client.submit_job(lines, **options)).id
        return self

    async def status(self):
        return await self._cluster.front.client.get_job(self.id)

    async def finish(self):
        """Waits for the end. Returns the tally of its lines, and the seconds it had to spare."""

        async def ended():
            await asyncio.sleep(0.2)
            return (job := await self.status()).ended and job

        job, tally = await until(ended, 120), Tally()
        results = await collect(self._cluster.front.client.results(self.id))
        for question, result in zip(self._questions, results, strict=True):
            tally.add(question, result.get("error") or text_of(result))
        return tally, job.deadline_at - json.loads(job.batch_json)["completed_at"]
