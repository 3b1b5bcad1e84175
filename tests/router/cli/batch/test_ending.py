"""What a job cost and how it went, before and after it runs."""

import json

import pyarrow.parquet as pq
import pytest

from crossdock import CrossdockError
from support.engine import MODEL
from support.stack import job_file, policy, pool
from support.waiting import until

ASKED = ("--model", MODEL, "--prompt-field", "text")


@pytest.fixture
async def priced(stack, engine):
    price = {"input": 1000, "output": 3000}
    return await stack.router(policy(pool(engine, usd_per_million_tokens=price)))


async def test_the_end_gives_the_cost_and_the_causes(priced, tmp_path):
    (path := tmp_path / "in.csv").write_text("id,text\n007,a b c\n2,a\n3,reject\n")
    flags = ("--max-tokens", 2, "--output", tmp_path / "out.csv", "--format", "jsonl")
    done = await priced.cli("batch", "submit", path, *ASKED, *flags, "--max-failed", "10%")
    assert done.code == 1
    for said in ("1 context_length_exceeded", "max_tokens: 1", "Cost: $0.0130", "--max-failed"):
        assert said in done.err
    assert json.loads((tmp_path / "out.csv").read_text().splitlines()[0])["custom_id"] == "1"

    await priced.openai.files.delete(f"file-{done.out.strip().removeprefix('batch_')}")
    later = await priced.cli(
        "batch", "results", done.out[:12], "--output", tmp_path / "out.parquet"
    )
    assert later.code == 0, later.err
    assert pq.read_table(tmp_path / "out.parquet")["id"].to_pylist() == ["007", "2", "3"]
    await priced.run_job(job_file(["a"]))
    with pytest.raises(CrossdockError, match="Several jobs"):
        await priced.client.get_job("batch_0")


async def test_a_running_job_shows_dollars_so_far_and_expected(priced, engine):
    job = await priced.client.submit_job(job_file(["a", "hold", "hold", "hold"]))
    job = await priced.job_reaches(job.id, lambda job: job.completed)
    ours = json.loads(job.batch_json)["crossdock"]
    assert (ours["usd"], ours["estimated_usd"]) == pytest.approx((0.004, 0.016))
    engine.release.set()
    await until(lambda: not engine.running)


async def test_an_unknown_price_stays_unknown(front):
    job, _ = await front.run_job(job_file(["a"]))
    assert not job.HasField("usd")
    assert job.why_no_price == "the policy has no price for pool tpu"


async def test_a_sample_runs_only_its_lines_and_brackets_the_whole(priced, engine):
    rows = "text\n" + "".join("a " * (1 + n // 100) + "\n" for n in range(1000))
    flags = ("--sample", 50, "--max-tokens", 10, "--json")
    found = (await priced.cli("batch", "submit", "-", *ASKED, *flags, stdin=rows.encode())).json
    assert (len(engine.seen), found["lines"]) == (50, 1000)
    assert found["usd"]["low"] < 5500 * 0.004 < found["usd"]["high"] < 2 * found["usd"]["low"]
    assert (await priced.client.estimate_job(found["id"])).usd._asdict() == found["usd"]
    job = await priced.client.get_job(found["id"])
    assert job.estimated_usd == pytest.approx(found["usd"]["estimate"]) == job.usd * 20


async def test_a_small_sample_allows_for_rows_that_it_missed(priced):
    rows = "text\n" + "a\n" * 98 + ("a " * 2000 + "\n") * 2
    asked = {"model": MODEL, "prompt_field": "text", "max_tokens": 5}
    sample = await priced.client.submit_job(rows.encode(), sample=4, **asked)
    found = await priced.client.estimate_job(sample.id)
    truth = (98 + 4000) * 0.001 + (98 + 10) * 0.003
    assert found.prompt_tokens.estimate == 100
    assert found.usd.low < found.usd.estimate < truth < found.usd.high
