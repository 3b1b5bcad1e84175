"""An answer that does not match its schema is a failed line."""

import asyncio
import json

import pytest

from crossdock_router.background import Background
from crossdock_router.jobs.run.schemas import Schemas, Verdict
from support.engine import MODEL

LABEL = {"type": "object", "properties": {"label": {"enum": ["a"]}}, "required": ["label"]}


def asking(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


@pytest.fixture
async def check():
    schemas = Schemas(background := Background())

    def check(fields, *messages, tenant="team"):
        answer = {"choices": [{"message": message} for message in messages]}
        return schemas.check(tenant, json.dumps(fields).encode(), json.dumps(answer).encode())

    yield check
    await background.stop()


@pytest.mark.parametrize("route", ["chat", "responses"])
async def test_a_cut_answer_fails_keeps_its_text_and_is_retried(front, route):
    rows = b'text\n{"label": "a"}\n{ "label": "a" }\n{"label": "b"}\n'
    asked = {"model": MODEL, "prompt_field": "text", "max_tokens": 2, "route": route}
    job = await front.client.submit_job(rows, schema=LABEL, **asked)
    job = await front.client.wait_for_job(job.id)
    assert (job.completed, dict(job.failures)) == (1, {"schema_mismatch": 2})
    table = (await front.client.results_table(job.id)).to_pydict()
    assert table["answer"][1] == '{ "label":' and table["completion_tokens"][1] == 2
    assert "not valid JSON" in table["error"][1] and "$.label" in table["error"][2]
    again = await front.client.wait_for_job((await front.client.retry_job(job.id)).id)
    assert (await front.client.results_table(again.id, spread=True))["label"].to_pylist() == [
        None,
        "b",
    ]


async def test_each_line_is_held_to_its_own_schema(front):
    bodies = [
        {"response_format": {"type": "json_object"}},
        {"guided_json": json.dumps(LABEL)},
        asking({"type": "string"}),
        {},
    ]
    common = {"model": MODEL, "messages": [{"role": "user", "content": '"a"'}]}
    lines = (json.dumps({"custom_id": n, "body": common | b}) for n, b in enumerate(bodies))
    job, results = await front.run_job("\n".join(lines).encode())
    assert [bool(result["error"]) for result in results] == [True, True, False, False]
    table = await front.client.results_table(job.id)
    assert table["answer"].to_pylist()[2:] == ["a", '"a"']


async def test_every_choice_is_checked_and_a_tool_call_is_no_answer(check):
    good, call = {"content": '{"label": "a"}'}, {"tool_calls": [{"id": "c"}]}
    assert await check(asking(LABEL), good, call) == Verdict()
    assert await check(asking(LABEL), call) is None
    assert (await check(asking(LABEL), good, {"content": None})).code == "schema_mismatch"
    assert (await check(asking({"type": "number"}), {"content": "NaN"})).code == "schema_mismatch"
    assert await check(asking(LABEL), {"refusal": "No."}) == Verdict("refusal", "No.")


async def test_a_reference_to_a_server_or_a_file_is_never_followed(check, tmp_path):
    visits = []
    (path := tmp_path / "any.json").write_text("{}")
    async with await asyncio.start_server(
        lambda _, w: visits.append(w.close()), "127.0.0.1"
    ) as server:
        for url in (f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/", path.as_uri()):
            assert (await check(asking({"$ref": url}), {"content": "1"})).code == "schema_unchecked"
    assert visits == []


async def test_a_schema_that_takes_forever_fails_its_line_alone(check):
    levels = {str(n): {"anyOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(60)}
    endless = {"$defs": levels | {"60": {"type": "string"}}, "$ref": "#/$defs/0"}
    slow = asyncio.ensure_future(check(asking(endless), {"content": "1"}))
    behind = asyncio.ensure_future(check(asking({}), {"content": "1"}))
    assert await check(asking({}), {"content": "1"}, tenant="other") == Verdict()
    assert not slow.done()
    assert ((await slow).code, await behind) == ("schema_unchecked", Verdict())
