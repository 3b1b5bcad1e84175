import signal

import pytest

from crossdock_router.calls.partial import Partial
from crossdock_router.jobs.storage.partials import Partials
from crossdock_router.store.blobs import Blobs
from crossdock_router.timings import Timings
from support.stack import collect, job_file, policy, text_of
from support.waiting import until
from support.writer import Writer, answer_to

SAVES_OFTEN = Timings(save_partials=0.1)
LINES = ["write 900 a", "write 900 b"]


@pytest.fixture
async def writer(stack):
    return await stack.engine(Writer, token=0.05)


def saved(stack):
    return list(stack.blobs.glob("jobs/*/partials/*"))


async def finish(front, job, writer):
    writer.token = 0
    await front.client.wait_for_job(job.id)
    results = await collect(front.client.results(job.id))
    assert [text_of(result) for result in results] == [answer_to(line) for line in LINES]
    assert {r["response"]["body"]["usage"]["completion_tokens"] for r in results} == {901}
    return [result["crossdock"]["resumes"] for result in results]


async def test_a_router_that_shuts_down_loses_no_more_than_a_chunk(stack, writer):
    redis = await stack.redis()
    front = await stack.router_process(policy(writer), "--drain-timeout", "100ms", redis=redis)
    job = await front.client.submit_job(job_file(LINES))
    await until(lambda: writer.tokens_written > 60)
    assert await front.process.stop(signal.SIGTERM) == 0
    writer.token = 0
    successor = await stack.router(policy(writer), redis)
    assert await finish(successor, job, writer) == [1, 1]
    assert writer.tokens_written <= 2 * (901 + 8)
    assert not saved(stack)
    rows = (await successor.admin("GetReport")).rows
    assert sum(row.completion_tokens for row in rows) == 2 * 901


@pytest.mark.parametrize("damage", [None, b'{"format": 1, "lines": {"0": '])
async def test_another_router_goes_on_from_what_a_dead_one_saved(stack, writer, damage):
    first = await stack.router(policy(writer), await stack.redis(), timings=SAVES_OFTEN)
    job = await first.client.submit_job(job_file(LINES))
    await until(lambda: writer.tokens_written > 60 and saved(stack))
    (path,) = saved(stack)
    at_death = path.read_bytes()
    await first.stop()
    path.write_bytes(damage or at_death)
    writer.token = 0
    successor = await stack.router(policy(writer), await stack.redis())
    assert await finish(successor, job, writer) == ([0, 0] if damage else [1, 1])


async def test_a_cancelled_job_keeps_no_partial_answer(stack, writer):
    front = await stack.router(policy(writer), await stack.redis(), timings=SAVES_OFTEN)
    job = await front.client.submit_job(job_file(LINES))
    await until(lambda: saved(stack))
    await front.client.cancel_job(job.id)
    await front.client.wait_for_job(job.id)
    assert not saved(stack)


async def test_past_the_limit_the_longest_answers_are_kept(tmp_path):
    store = Partials(Blobs(str(tmp_path)), 2500)
    partials = {n: Partial(tokens=n, head={"id": "x" * 1000}) for n in (1, 3, 2)}
    await store.save("job", 0, partials)
    assert await store.read("job", 0) == {3: partials[3], 2: partials[2]}
