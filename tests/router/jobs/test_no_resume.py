"""A job that is submitted with resuming off restarts a line that is cut."""

import pytest

from crossdock import CrossdockError
from support.engine import answers
from support.stack import collect, job_file, policy, text_of
from support.writer import Writer, answer_to

PROMPT = "write 60"
FILE = job_file([PROMPT], max_tokens=4000)


@pytest.fixture
async def engine(stack):
    return await stack.engine(Writer)


@pytest.fixture
async def front(stack, engine):
    return await stack.router(policy(engine))


async def with_python(front, resume):
    return (await front.client.submit_job(FILE, **{} if resume else {"resume": False})).id


async def with_the_command(front, resume):
    flags = () if resume else ("--no-resume",)
    return (await front.cli("batch", "submit", "-", *flags, stdin=FILE)).out.strip()


async def with_the_openai_sdk(front, resume):
    file = await front.openai.files.create(file=("job.jsonl", FILE), purpose="batch")
    batch = await front.openai.batches.create(
        input_file_id=file.id,
        endpoint="/v1/chat/completions",
        completion_window="24h",
        extra_body={} if resume else {"crossdock": {"resume": False}},
    )
    return batch.id


async def resumes_of(front, job_id):
    await front.client.wait_for_job(job_id, timeout=60)
    (result,) = await collect(front.client.results(job_id))
    assert text_of(result) == answer_to(PROMPT)
    return result["crossdock"]["resumes"]


@pytest.mark.parametrize("submit", [with_python, with_the_command, with_the_openai_sdk])
async def test_a_line_that_is_cut_resumes_unless_its_job_says_not_to(front, engine, submit):
    for resume, resumes in ((True, 1), (False, 0)):
        engine.cuts = [20]
        assert await resumes_of(front, await submit(front, resume)) == resumes


async def test_a_retried_job_keeps_the_setting(front, engine):
    for resume, resumes in ((True, 1), (False, 0)):
        engine.script = answers(400, {"error": {"message": "not now"}})
        failed, _ = await front.run_job(FILE, resume=resume)
        engine.script, engine.cuts = None, [20]
        assert await resumes_of(front, (await front.client.retry_job(failed.id)).id) == resumes


async def test_an_idempotency_key_does_not_return_a_job_with_the_other_setting(front):
    first = await front.client.submit_job(FILE, idempotency_key="k", resume=False)
    assert (await front.client.submit_job(FILE, idempotency_key="k", resume=False)).id == first.id
    with pytest.raises(CrossdockError, match="other options"):
        await front.client.submit_job(FILE, idempotency_key="k")
