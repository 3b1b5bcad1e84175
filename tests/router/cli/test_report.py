import asyncio
import csv
import io
import json

import pytest

from crossdock_router.cli.output import print_table
from support.stack import chat, job_file, policy, pool


@pytest.fixture
async def front(stack, engine, tpu):
    dear = pool(engine, usd_per_million_tokens={"input": 1000, "output": 3000})
    cheap = pool(tpu, accelerator="tpu", usd_per_million_tokens={"input": 500, "output": 500})
    return await stack.router(policy(dear, cheap))


async def test_the_report_prices_work_and_states_the_savings(front):
    await front.post(chat("a b c d", stream=True))
    job, _ = await front.run_job(job_file(["a b c d e"] * 2))
    report = (await front.cli("report", "--since", "30d", "--by", "pool,job", "--json")).json
    rows = {(r["group"]["pool"], r["group"]["job"]): r for r in report["rows"]}
    assert rows["gpu", ""]["usd"] == pytest.approx(4 * 0.001 + 4 * 0.003)
    assert rows["tpu", job.id]["usd"] == pytest.approx(20 * 0.0005)
    assert report["savings_usd"] == pytest.approx(10 * 0.001 + 10 * 0.003 - 20 * 0.0005)
    table = (await front.cli("report")).out
    assert "$0.0260" in table and "$0.0300" in table and "Method:" in table


async def test_in_csv_a_label_never_becomes_a_formula(front):
    texts = ["=HYPERLINK(1)", " +1", "-2", "@SUM(A1)", "\t=1", 'a,"b";=c']
    for text in texts:
        await front.post(chat("hi", metadata={"team": text}))
    out = (await front.cli("report", "--by", "label:team", "--csv")).out
    cells = [row["label:team"] for row in csv.DictReader(io.StringIO(out))]
    assert sorted(cells) == sorted([*(f"'{text}" for text in texts[:-1]), texts[-1]])


async def test_chat_pools_and_calls_tell_where_a_call_ran(front):
    answer = await front.cli("chat", "hello there", "--lane", "batch")
    assert answer.out == "hello there\n" and "pool tpu" in answer.err
    request_id = answer.err.split()[-1].rstrip("]")
    looked_up = (await front.cli("calls", request_id)).out
    assert all(word in looked_up for word in ("hint", "tpu", "queue time", "attempt 1"))
    assert (await front.cli("calls", "req_unknown")).code == 1
    assert "drained" in (await front.cli("pools", "drain", "tpu", "--wait")).out
    await front.cli("pools", "undrain", "tpu")
    found = (await front.cli("pools", "--json")).json
    assert [(p["name"], p["draining"], p["capacity"]) for p in found] == [
        ("gpu", False, 64),
        ("tpu", False, 64),
    ]


async def test_a_canary_is_set_beside_the_rest_of_its_lane(stack, engine):
    slow = await stack.engine(token=0.1)
    rules = policy(engine, slow, interactive={"canary": {"pool": "tpu", "share": "50%"}})
    front = await stack.router(rules)

    async def call(number):
        await front.post(chat(f"a b c {number}", stream=True))

    await asyncio.gather(*map(call, range(150)))
    [found] = (await front.cli("report", "--json")).json["canaries"]
    canary, rest = found["canary"], found["rest"]
    assert (canary["pools"], rest["pools"]) == (["tpu"], ["gpu"])
    assert (canary["requests"], rest["requests"]) == (len(slow.seen), len(engine.seen))
    assert (found["errors"], found["output_token"]) == ("no clear difference", "higher")
    assert "canary (tpu)" in (await front.cli("report")).out
    assert 'via="canary"' in await (await front.request("GET", "/metrics")).text()
    roles = {found.name: list(found.roles) for found in await front.client.list_pools()}
    assert "interactive canary" in roles["tpu"]


def test_a_narrow_terminal_splits_no_number(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    numbers = ["1,234,567,890", "$12,345.67", "1,234.5 s"] * 3
    print_table(["pool", *["tokens in"] * 9], [["a-pool-with-a-long-name", *numbers]])
    printed = capsys.readouterr().out
    assert [printed.count(number) for number in numbers] == [3] * 9


async def test_chat_reads_standard_input_and_a_call_is_found_by_a_prefix(front):
    reply = (await front.cli("chat", "--json", stdin="from a pipe".encode("utf-16"))).json
    assert reply["text"] == "from a pipe"
    (call,) = (await front.cli("calls", reply["route"]["request_id"][:9], "--json")).json
    assert call["request_id"] == reply["route"]["request_id"]


async def test_parity_says_when_it_could_not_run(front):
    done = await front.cli("parity", "gpu", "nowhere", "--json")
    assert (done.code, json.loads(done.out)["outcome"]) == (1, "could_not_run")
    assert "could not run" in done.err


async def test_the_report_shows_the_known_part_of_a_cost(stack, engine, tpu):
    priced = pool(engine, usd_per_million_tokens={"input": 1e6, "output": 1e6})
    front = await stack.router(policy(priced, tpu))
    await front.post(chat("a"))
    printed = (await front.cli("report", "--since", "1h")).out
    assert "Total cost: ≥$2.00" in printed and "Pool tpu has no price" in printed
