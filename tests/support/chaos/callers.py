"""Callers who submit, watch, pause and cancel jobs at any router, and retry what fails."""

import asyncio
import itertools
import json
import time

import openai

from crossdock import CrossdockError
from support.chaos.checker import Expected
from support.engine import MODEL
from support.stack import chat, collect

_HABITS = ("watch", "cancel", "walk away", "pause", "expire")
# Words, and their weights. Faults cut long answers, and the longest outlast a save of their part.
_LENGTHS = (0, 1, 2, 12, 60, 500), (30, 30, 30, 7, 2.7, 0.3)


def _job_file(prompts, two_routes):
    lines = []
    for number, (custom_id, prompt) in enumerate(prompts.items()):
        url, body = "/v1/chat/completions", chat(prompt)
        if two_routes and number % 3 == 0:
            url, body = "/v1/completions", {"model": MODEL, "prompt": prompt}
        lines.append({"custom_id": custom_id, "method": "POST", "url": url, "body": body})
    return "".join(json.dumps(line) + "\n" for line in lines).encode()


class Callers:
    def __init__(self, fronts, checker, chance):
        self.stopping = False
        self.odd_errors: list[str] = []
        self._fronts, self._checker, self._chance = fronts, checker, chance
        self._numbers = itertools.count()
        self._in_doubt: list[Expected] = []

    async def ask(self, call):
        """Tries any router until one answers. Only "unavailable" is a fair way to fail."""
        give_up = time.monotonic() + 180
        while True:
            assert time.monotonic() < give_up, f"no router answers: {self.odd_errors[-3:]}"
            try:
                async with asyncio.timeout(5):
                    return await call(self._chance.choice(self._fronts))
            except (TimeoutError, openai.APIConnectionError):
                pass
            except CrossdockError as error:
                if error.code == "conflict":
                    return None  # the job ended first
                if error.code and error.status.name != "UNAVAILABLE":
                    self.odd_errors.append(str(error))
            except openai.APIStatusError as error:
                if error.status_code != 503:
                    self.odd_errors.append(str(error))
            await asyncio.sleep(0.2)

    async def keep_calling(self):
        while not self.stopping:
            number = next(self._numbers)
            habit = _HABITS[number % len(_HABITS)]
            expected = await self._submit(number)
            if habit == "walk away":
                continue  # asking for a job can mend it, so some must end with nobody asking
            await self._watch(expected, lambda job: job.completed > 20)
            if habit == "cancel":
                await self._cancel(expected)
            elif habit == "pause":
                await self._pause(expected)
            elif habit == "expire":
                await self._expire(expected)
            await self._watch(expected, lambda job: False)

    async def resume_doubtful_jobs(self):
        """A pause that timed out at a frozen router can land after the resume."""
        for expected in self._in_doubt:
            await self._resume(expected)

    async def read(self, expected):
        async def both(front):
            job = await front.client.get_job(expected.job_id)
            return job, await collect(front.client.result_lines(expected.job_id))

        job, lines = await self.ask(both)
        if job.ended:
            self._checker.saw_end(expected, job, lines)
        else:
            self._checker.saw_results(expected, lines)
        return job

    async def _submit(self, number):
        name, chance = f"job-{number}", self._chance
        prompts = {
            f"id-{n}": chance.choices(("", "reject ", "poison "), (97.5, 2, 0.5))[0]
            + f"{name} line {n}"
            + "".join(f" w{word}" for word in range(chance.choices(*_LENGTHS)[0]))
            for n in range(chance.randint(100, 500))
        }
        expected = Expected(name, prompts, has_key=number % 3 > 0)
        self._checker.jobs.append(expected)
        key, labels = name if expected.has_key else None, {"name": name}
        data = _job_file(prompts, two_routes=number % 2 == 0)
        if number % 2 == 0:
            job = await self.ask(
                lambda front: front.client.submit_job(data, labels=labels, idempotency_key=key)
            )
        else:
            file = await self.ask(
                lambda front: front.openai.files.create(file=(name, data), purpose="batch")
            )
            job = await self.ask(
                lambda front: front.openai.batches.create(
                    input_file_id=file.id,
                    endpoint="/v1/chat/completions",
                    completion_window="24h",
                    metadata=labels,
                    extra_headers={"idempotency-key": key} if key else {},
                )
            )
        expected.job_id = job.id
        return expected

    async def _watch(self, expected, enough):
        while not (self.stopping or (job := await self.read(expected)).ended or enough(job)):
            await asyncio.sleep(0.5)

    async def _cancel(self, expected):
        expected.statuses.add("cancelled")
        job = await self.ask(lambda front: front.client.cancel_job(expected.job_id))
        self._checker.saw_status(expected, job)
        if job.status == "cancelling" and job.completed + job.failed < job.total:
            expected.statuses = {"cancelled"}

    async def _pause(self, expected):
        tries = []

        def pause(front):
            tries.append(front)
            return front.client.pause_job(expected.job_id)

        await self.ask(pause)
        if len(tries) > 1:
            self._in_doubt.append(expected)
        await asyncio.sleep(self._chance.uniform(0, 2))
        await self._resume(expected)

    async def _resume(self, expected):
        await self.ask(lambda front: front.client.resume_job(expected.job_id))

    async def _expire(self, expected):
        expected.statuses.add("expired")
        await self.ask(lambda front: front.client.update_job(expected.job_id, deadline=1))
