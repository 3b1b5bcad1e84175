"""Every route, through the real SDK with strict validation, both blocking and async."""

import asyncio
import inspect
import json

import openai
import pytest

from support.engine import MODEL, event, sends
from support.stack import chat, collect, job_file, policy, pool, text_of
from support.waiting import until


class Sdk:
    """Runs the same test steps on either client; the blocking one works in a thread."""

    def __init__(self, client):
        self.client = client

    async def __call__(self, step):
        if isinstance(self.client, openai.OpenAI):
            return await asyncio.to_thread(step, self.client)
        value = step(self.client)
        return await value if inspect.isawaitable(value) else value

    async def all(self, step):
        """Every item of a stream or of a paged list."""
        if isinstance(self.client, openai.OpenAI):
            return await asyncio.to_thread(lambda: list(step(self.client)))
        return await collect(await step(self.client))

    async def upload(self, data, name="job.jsonl"):
        return await self(lambda c: c.files.create(file=(name, data), purpose="batch"))

    async def batch(self, data, window="24h", **fields):
        file = await self.upload(data)
        asked = {"endpoint": "/v1/chat/completions", "completion_window": window} | fields
        return await self(lambda c: c.batches.create(input_file_id=file.id, **asked))

    async def reaches(self, step, *statuses):
        async def reached():
            found = await self(step)
            return found.status in statuses and found

        return await until(reached)

    async def ended(self, batch):
        ends = ("completed", "failed", "expired", "cancelled")
        return await self.reaches(lambda c: c.batches.retrieve(batch.id), *ends)

    async def lines(self, file_id):
        content = (await self(lambda c: c.files.content(file_id))).content
        assert (await self(lambda c: c.files.retrieve(file_id))).bytes == len(content)
        return [json.loads(line) for line in content.splitlines()]


@pytest.fixture(params=["sync /v1", "async /v1", "async /batch/v1"])
def sdk(request, front):
    kind, path = request.param.split()
    client = front.openai_for("none", path)
    if kind == "sync":
        client = openai.OpenAI(
            base_url=client.base_url, api_key="none", _strict_response_validation=True
        )
    runner = Sdk(client)
    runner.lane, runner.pool = ("batch", "tpu") if "batch" in path else ("interactive", "gpu")
    return runner


async def test_chat_answers_whole_and_streamed_and_names_its_route(sdk):
    raw = await sdk(lambda c: c.chat.completions.with_raw_response.create(**chat("to be")))
    assert raw.parse().choices[0].message.content == "to be"
    assert (raw.headers["x-crossdock-lane"], raw.headers["x-crossdock-pool"]) == (
        sdk.lane,
        sdk.pool,
    )
    assert raw.headers["x-crossdock-rule"] == ("hint" if sdk.lane == "batch" else "default")
    parts = await sdk.all(lambda c: c.chat.completions.create(**chat("or not", stream=True)))
    assert [part.choices[0].delta.content for part in parts] == ["or", " not", None]
    asked = chat("or not", stream=True, stream_options={"include_usage": True})
    parts = await sdk.all(lambda c: c.chat.completions.create(**asked))
    assert (parts[-1].choices, parts[-1].usage.completion_tokens) == ([], 2)


@pytest.mark.filterwarnings("ignore:deprecated")
async def test_completions_embeddings_and_models(sdk):
    done = await sdk(lambda c: c.completions.create(model=MODEL, prompt="a b c", max_tokens=2))
    assert (done.choices[0].text, done.choices[0].finish_reason) == ("a b", "length")
    vectors = await sdk(lambda c: c.embeddings.create(model=MODEL, input=["abc", "z"]))
    assert [item.embedding for item in vectors.data] == [[3, 0.5], [1, 0.5]]
    assert [model.id for model in await sdk.all(lambda c: c.models.list())] == [MODEL]
    assert (await sdk(lambda c: c.models.retrieve(MODEL))).id == MODEL
    with pytest.raises(openai.NotFoundError):
        await sdk(lambda c: c.models.retrieve("org/other"))


async def test_responses_answer_whole_streamed_and_in_the_background(sdk, tpu):
    whole = await sdk(lambda c: c.responses.create(model=MODEL, input="hi there"))
    assert whole.output_text == "hi there"
    events = await sdk.all(lambda c: c.responses.create(model=MODEL, input="hi", stream=True))
    assert [e.type for e in events] == ["response.output_text.delta", "response.completed"]

    later = await sdk(lambda c: c.responses.create(model=MODEL, input="no rush", background=True))
    assert later.status == "queued"
    done = await sdk.reaches(lambda c: c.responses.retrieve(later.id), "completed")
    assert (done.id, done.output_text) == (later.id, "no rush")
    assert "background" not in tpu.seen[-1].body

    held = await sdk(lambda c: c.responses.create(model=MODEL, input="hold", background=True))
    await until(lambda: tpu.running)
    assert (await sdk(lambda c: c.responses.cancel(held.id))).status == "cancelled"
    await until(lambda: tpu.aborted)
    bad = await sdk(lambda c: c.responses.create(model=MODEL, input="reject", background=True))
    failed = await sdk.reaches(lambda c: c.responses.retrieve(bad.id), "failed")
    assert failed.error.message == "the prompt is too long"
    assert await sdk.all(lambda c: c.batches.list()) == []


async def test_files_are_stored_listed_in_pages_and_deleted(sdk):
    files = [await sdk.upload(b"line %d\r\n" % n, f"é {n}.jsonl") for n in range(5)]
    listed = await sdk.all(lambda c: c.files.list(limit=2))
    assert [file.filename for file in listed] == [f"é {n}.jsonl" for n in (4, 3, 2, 1, 0)]
    assert await sdk.all(lambda c: c.files.list(limit=2, order="asc")) == files
    assert await sdk.all(lambda c: c.files.list(purpose="batch_output")) == []
    assert (await sdk(lambda c: c.files.content(files[1].id))).content == b"line 1\r\n"
    assert (await sdk(lambda c: c.files.delete(files[1].id))).deleted
    with pytest.raises(openai.NotFoundError):
        await sdk(lambda c: c.files.retrieve(files[1].id))


async def test_a_batch_splits_its_results_and_is_the_same_job_over_grpc(sdk, front):
    batch = await sdk.batch(job_file(["one", "reject", "three"]), metadata={"team": "search"})
    assert batch.status == "validating"
    batch = await sdk.ended(batch)
    assert (batch.status, batch.metadata) == ("completed", {"team": "search"})
    assert batch.request_counts.to_dict() == {"total": 3, "completed": 2, "failed": 1}
    assert [text_of(line) for line in await sdk.lines(batch.output_file_id)] == ["one", "three"]
    assert [line["custom_id"] for line in await sdk.lines(batch.error_file_id)] == ["id-1"]
    assert json.loads((await front.client.get_job(batch.id)).batch_json) == batch.to_dict()

    job, _ = await front.run_job(job_file(["from gRPC"]))
    other = await sdk(lambda c: c.batches.retrieve(job.id))
    assert other.error_file_id is None
    assert (await sdk.lines(other.input_file_id))[0]["custom_id"] == "id-0"
    assert [b.id for b in await sdk.all(lambda c: c.batches.list(limit=1))] == [job.id, batch.id]


async def test_a_bad_file_fails_its_batch_with_line_numbers(sdk):
    batch = await sdk.ended(await sdk.batch(job_file(["fine"]) + b"\n{oops\n"))
    assert (batch.status, [(e.line, e.code) for e in batch.errors.data]) == (
        "failed",
        [(3, "invalid_json")],
    )
    batch = await sdk.ended(await sdk.batch(job_file(["fine"], model="gpt-9")))
    assert [(e.line, e.code) for e in batch.errors.data] == [(1, "model_not_found")]


async def test_cancel_and_expiry_keep_finished_lines_and_explain_the_rest(sdk, front):
    prompts = ["done", "hold ü", "hold"]
    batch = await sdk.batch(job_file(prompts))
    await front.job_reaches(batch.id, lambda job: job.completed == 1)
    assert (await sdk(lambda c: c.batches.cancel(batch.id))).status == "cancelling"
    for ending, status in (
        (batch, "cancelled"),
        (await sdk.batch(job_file(prompts), "2s"), "expired"),
    ):
        ended = await sdk.ended(ending)
        assert ended.status == status
        assert [text_of(line) for line in await sdk.lines(ended.output_file_id)] == ["done"]
        errors = await sdk.lines(ended.error_file_id)
        assert [line["error"]["code"] for line in errors] == [f"batch_{status}"] * 2


async def test_a_responses_stream_that_fails_or_ends_early_raises(front, engine):
    delta = {"type": "response.output_text.delta", "delta": "Hel"}
    failed = {"type": "response.failed", "response": {"error": {"message": "no memory"}}}
    lenient = openai.AsyncOpenAI(base_url=f"{front.url}/v1", api_key="none")
    for ending, message in ((b"", "no finish reason"), (event(failed), "no memory")):
        engine.script = sends(event(delta), ending)
        with pytest.raises(openai.APIError, match=message):
            await collect(await lenient.responses.create(model=MODEL, input="hi", stream=True))
    await lenient.close()


async def test_responses_go_as_chat_if_a_pool_of_the_lane_lacks_that_route(stack, engine, tpu):
    rules = policy(
        pool(engine, features=["-responses"]), tpu, interactive={"pools": ["gpu", "tpu"]}
    )
    front = await stack.router(rules)
    for _ in range(4):
        await front.openai.responses.create(model=MODEL, input="hi")
    assert [seen.path for seen in engine.seen + tpu.seen] == ["/v1/chat/completions"] * 4
