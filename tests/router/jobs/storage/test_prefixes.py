import os
import random

from hypothesis import given
from hypothesis import strategies as st

from crossdock_router.jobs.storage.prefixes import LONG_BYTES, shared_bytes
from support.engine import answers, prompt_of
from support.stack import collect, job_file, policy, pool


@given(st.integers(0, 3 * LONG_BYTES), st.binary(max_size=50), st.binary(max_size=50))
def test_a_long_common_prefix_is_measured_exactly(length, first, second):
    prompts = [b"x" * length + end for end in (first, second)]
    common = len(os.path.commonprefix(prompts))  # noqa: RUF071  (texts, not paths)
    assert shared_bytes(*prompts) == (common if common >= LONG_BYTES else 0)


async def test_a_shuffled_job_runs_by_document_and_gives_results_in_input_order(stack):
    engines = [await stack.engine() for _ in range(3)]
    front = await stack.router(policy(pool(*engines, max_concurrency=4)))
    prompts = [f"{f'doc{d} ' * 1000}question{q}" for d in range(8) for q in range(32)]
    random.Random(1).shuffle(prompts)

    async def rejects_some(request, body):
        is_odd = prompt_of(body).endswith("7")
        return await answers(400, {"error": {"param": "x"}})(request, body) if is_odd else None

    for engine in engines:
        engine.script = rejects_some
    job, results = await front.run_job(job_file(prompts, max_tokens=1))
    assert [result["custom_id"] for result in results] == [f"id-{n}" for n in range(256)]
    documents = [{seen.prompt[:4] for seen in engine.seen} for engine in engines]
    assert sum(map(len, documents)) == 8 and all(documents)

    again = await front.client.retry_job(job.id)
    await front.client.wait_for_job(again.id)
    retried = [result["custom_id"] for result in await collect(front.client.results(again.id))]
    assert retried == [f"id-{n}" for n, prompt in enumerate(prompts) if prompt.endswith("7")]
