"""Every reader of lines sees one line for each result, and a file's stated size is true."""

import json

from crossdock.v1.jobs_pb2 import JobRequest
from support.engine import MODEL, answers, chunk, is_test
from support.stack import chat, collect, text_of

ODD = "é\u0085a\u2028b\u2029c"


async def cancelled_job(front, engine):
    """A job with one answer, one error and one line that never ran, each with separators."""

    async def script(request, body):
        prompt = "" if is_test(request) else body["messages"][0]["content"]
        if prompt == "fail":
            return await answers(400, {"error": {"message": ODD}})(request, body)
        if prompt == "answer":
            choice = {"index": 0, "message": {"content": ODD}, "finish_reason": "stop"}
            response = await answers(200, {})(request, body)
            response.text = json.dumps(chunk() | {"choices": [choice]}, ensure_ascii=False)
            return response
        return None

    engine.script = script
    lines = [{"custom_id": ODD + word, "body": chat(word)} for word in ("answer", "fail", "hold")]
    job = await front.client.submit_job("\n".join(map(json.dumps, lines)).encode())
    await front.job_reaches(job.id, lambda job: job.completed == job.failed == 1)
    await front.client.cancel_job(job.id)
    await front.client.wait_for_job(job.id, timeout=60)
    return job.id


async def test_line_separators_are_escaped_wherever_results_are_lines(front, tpu):
    job_id = await cancelled_job(front, tpu)
    lines = await collect(front.client.result_lines(job_id))
    assert (await front.cli("batch", "results", job_id)).out.splitlines() == lines
    results = [json.loads(line) for line in lines]
    assert [result["custom_id"].removeprefix(ODD) for result in results] == [
        "answer",
        "fail",
        "hold",
    ]
    assert (text_of(results[0]), results[1]["error"]["message"]) == (ODD, ODD)

    batch = await front.openai.batches.retrieve(job_id)
    listed = {file.id: file.bytes async for file in front.openai.files.list()}
    for file_id, own in ((batch.output_file_id, lines[:1]), (batch.error_file_id, lines[1:])):
        content = await front.openai.files.content(file_id)
        assert content.text.splitlines() == own
        stated = (await front.openai.files.retrieve(file_id)).bytes
        assert stated == listed[file_id] == len(content.content)

    retried = await front.openai.batches.retrieve((await front.client.retry_job(job_id)).id)
    assert len((await front.openai.files.content(retried.input_file_id)).text.splitlines()) == 2


async def test_a_table_of_json_rows_has_one_line_for_each_row(front):
    row, client = {"text": ODD}, front.client
    job = await client.submit_job(json.dumps(row).encode(), model=MODEL, prompt_field="text")
    pieces = await collect(client.call_stream(client._jobs.StreamTable, JobRequest(id=job.id)))
    text = b"".join(piece.chunk for piece in pieces).decode()
    assert [json.loads(line) for line in text.splitlines()] == [row]
