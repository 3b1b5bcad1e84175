"""The checker must be able to fail: on readings that were tampered with, and on a real router."""

import json
import shutil

import pytest

from crossdock.v1.jobs_pb2 import Job
from crossdock_router.store import keys
from support.chaos.checker import Checker, Expected
from support.chaos.engine import NeverTheSame
from support.stack import collect, job_file, policy


def line(custom_id, text, serial=0):
    response = {"body": {"id": serial, "choices": [{"text": text}]}}
    return json.dumps({"custom_id": custom_id, "response": response, "error": None})


def job(**fields):
    usual = {"id": "j", "status": "completed", "ended": True, "total": 2, "completed": 2}
    return Job(**usual | fields, labels={"name": "job"})


A, B = line("a", "one"), line("b", "two")
NEVER_RAN = json.dumps({"custom_id": "b", "error": {"code": "batch_cancelled"}})


@pytest.mark.parametrize(
    ("listing", "lines", "kinds"),
    [
        ([job()], [A, B], set()),
        ([job(total=1, completed=1)], [A], {"lost"}),
        ([], [A, B], {"lost"}),
        ([job(total=3, completed=3)], [A, B, B], {"doubled"}),
        ([job(), job(id="copy")], [A, B], {"doubled"}),
        ([job()], [line("a", "one", serial=1), B], {"changed"}),
        ([job(ended=False, status="in_progress")], [A, B], {"stuck"}),
        ([job()], [B, A], {"wrong"}),
        ([job()], [A, line("b", "one")], {"wrong"}),
        ([job(completed=1, failed=1)], [A, NEVER_RAN], {"wrong"}),
        ([job(completed=1)], [A, B], {"wrong"}),
        ([job(status="failed")], [A, B], {"wrong"}),
    ],
)
def test_each_kind_of_violation_is_found(listing, lines, kinds):
    checker, expected = (
        Checker(),
        Expected("job", {"a": "one", "b": "two"}, has_key=True, job_id="j"),
    )
    checker.jobs.append(expected)
    checker.saw_results(expected, [A])
    checker.saw_listing(listing)
    checker.saw_end(expected, listing[0] if listing else job(), lines)
    assert {violation.kind for violation in checker.violations} == kinds


@pytest.mark.parametrize("poison", [False, True])
@pytest.mark.parametrize("fails", [False, True])
def test_poison_lines_must_fail_and_no_others_may(poison, fails):
    prompt = "poison two" if poison else "two"
    checker, expected = Checker(), Expected("job", {"a": "one", "b": prompt})
    failure = json.dumps({"custom_id": "b", "error": {"code": "engine_failed"}})
    lines = [A, failure if fails else line("b", prompt)]
    checker.saw_end(expected, job(completed=2 - fails, failed=int(fails)), lines)
    assert bool(checker.violations) == (poison != fails)


async def test_results_that_really_ran_again_are_found(stack):
    engine = await stack.engine(NeverTheSame)
    front = await stack.router(policy(engine), await stack.redis())
    checker, expected = Checker(), Expected("job", {"id-0": "a", "id-1": "hold"})
    running = await front.client.submit_job(job_file(expected.prompts.values()))
    await front.job_reaches(running.id, lambda job: job.completed == 1)
    checker.saw_results(expected, await collect(front.client.result_lines(running.id)))
    await front.stop()
    # Beyond what the router can survive: both stores lose the result.
    shutil.rmtree(stack.blobs / keys.job_segments(running.id[6:]))
    engine.release.set()
    front = await stack.router(policy(engine), await stack.redis())
    ended = await front.client.wait_for_job(running.id)
    checker.saw_end(expected, ended, await collect(front.client.result_lines(running.id)))
    assert checker.counts() == {"lost": 0, "doubled": 0, "changed": 1, "stuck": 0, "wrong": 0}
