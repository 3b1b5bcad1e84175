"""The limits of docs/limits.md that no other test reaches: at each one, and just past it."""

import json

import pytest

from crossdock import CrossdockError
from crossdock_router import limits
from support.stack import chat, job_file


def labels(count=1, key=1, value=1):
    return {f"{number:0{key}}": "v" * value for number in range(count)}


@pytest.mark.parametrize(
    ("size", "most"),
    [
        ("count", limits.LABELS),
        ("key", limits.LABEL_KEY_CHARS),
        ("value", limits.LABEL_VALUE_CHARS),
    ],
)
async def test_labels(front, size, most):
    within, past = labels(**{size: most}), labels(**{size: most + 1})
    assert (await front.client.submit_job(job_file(["a"]), labels=within)).labels == within
    with pytest.raises(CrossdockError, match=str(most)):
        await front.client.submit_job(job_file(["a"]), labels=past)
    for given, status in ((within, 200), (past, 400)):
        header = ",".join(f"{key}={value}" for key, value in given.items())
        assert (await front.post(chat("a"), x_crossdock_labels=header)).status == status


async def test_json_may_be_nested_500_deep_in_a_call_and_in_a_job(front, engine, tpu):
    deep = json.loads("[" * 500 + "]" * 500)
    assert (await front.post(chat("a", tools=deep))).status == 200
    job, _ = await front.run_job(job_file(["a"], tools=deep))
    assert job.completed == 1
    assert engine.seen[0].body["tools"] == tpu.seen[0].body["tools"] == deep


async def test_a_custom_id(front):
    def named(length):
        return job_file(["a"]).replace(b"id-0", b"x" * length)

    _, results = await front.run_job(named(limits.CUSTOM_ID_CHARS))
    assert results[0]["custom_id"] == "x" * limits.CUSTOM_ID_CHARS
    with pytest.raises(CrossdockError, match=f"line 1.*{limits.CUSTOM_ID_CHARS}"):
        await front.client.submit_job(named(limits.CUSTOM_ID_CHARS + 1))


async def test_the_models_of_a_job(front):
    models = b"".join(
        job_file(["a"], model=f"m{n}").replace(b"id-0", b"%d" % n)
        for n in range(limits.JOB_PARTS + 1)
    )
    with pytest.raises(CrossdockError, match=str(limits.JOB_PARTS)):
        await front.client.submit_job(models)
