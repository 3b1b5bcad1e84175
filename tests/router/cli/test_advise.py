import json
import time

import msgspec
import pytest

from crossdock_router.store import keys
from crossdock_router.telemetry.sums import Account, Sums
from support.stack import MODEL, chat, job_file, policy, pool, run_cli


@pytest.fixture
async def front(stack, engine, tpu):
    gpus = pool(engine, chip="h100", usd_per_endpoint_hour=6)
    tpus = pool(tpu, accelerator="tpu", chip="v6e", usd_per_endpoint_hour=2)
    return await stack.router(policy(gpus, tpus, interactive={"ttft_p95": "2s"}))


async def test_advice_counts_calls_and_jobs_but_not_parity_and_names_pinned_work(front):
    await front.post(chat("a b c d"))
    await front.post(chat("a b c d"), x_crossdock_pool="gpu")
    job, _ = await front.run_job(job_file([f"a b {n}" for n in range(30)]), pool="tpu")
    ask = ("advise", "--since", "1h", "--price", "v6e:on-demand=3,spot=1", "--json")
    before = (await front.cli(*ask)).json
    assert (before["simulated"], before["calls"], before["jobs"]) == (True, 2, 1)
    assert before["today_usd_per_month"] == 8 * 730
    assert {(each["chip"], each["term"]) for each in before["fleet"]} >= {("v6e", "spot")}
    assert before["speeds"]["v6e"] == "measured on 30 job lines of pool tpu"
    assert before["speeds"]["h100"].startswith("not measured")
    assert job.id in before["pinned"][0] and "pool gpu: 1 of the last 2" in before["pinned"][1]

    assert (await front.cli("parity", "gpu", "tpu")).code == 0
    after = (await front.cli(*ask)).json
    assert [after[key] for key in ("calls", "speeds", "pinned")] == [
        before[key] for key in ("calls", "speeds", "pinned")
    ]


async def test_a_week_of_history_gives_a_fleet_a_bill_and_a_plot(front, tmp_path):
    now, totals = time.time(), front.router._totals
    for back in range(1, 7 * 24 + 2):
        hour = int(now // 3600) - back
        calls, lines = 360_000 if 9 <= hour % 24 < 13 else 40_000, 500_000 * (hour % 24 == 20)
        for name, lane, job, count in (
            ("gpu", "interactive", "", calls),
            ("tpu", "batch", f"{hour}", lines),
        ):
            field = msgspec.json.encode(Account("work", name, "", MODEL, lane, job=job)).decode()
            sums = msgspec.structs.astuple(Sums(count, count * 500, count * 100, count * 3))
            if count:
                totals.add(keys.ledger("hour", hour), field, sums, now)
    prices = ("--price", "h100:on-demand=8,3y=3.6", "--price", "tpu:on-demand=2.7,spot=0.8")
    done = await front.cli("advise", *prices, "--plot", tmp_path / "day.png")
    assert done.out.startswith("Simulated, from 7 d of history") and "jobs: 7)" in done.out
    for words in ("3y", "spot", "Today's costs $5,840 a month", "With reserved only"):
        assert words in done.out
    assert (tmp_path / "day.png").stat().st_size


async def test_too_little_history_and_bad_prices_are_clear_errors(front):
    assert "Advice needs a day" in (await front.cli("advise")).err
    assert "did any work" in (await front.cli("advise", "--since", "1h")).err
    await front.post(chat("a b c d"))
    causes = {"h10:1y=2": "h100", "h100:2y=2": "not one of", "h100:1y=nan": "needs dollars"}
    for price, cause in causes.items():
        done = await front.cli("advise", "--since", "1h", "--price", price)
        assert done.code == 2 and cause in done.err


async def test_a_trace_has_job_lines_that_replay_as_a_job_and_no_parity_calls(front, tmp_path):
    await front.run_job(job_file([f"a b {n}" for n in range(5)]), deadline=7200)
    await front.post(chat("a b c d"))
    await front.cli("parity", "gpu", "tpu")
    trace = tmp_path / "trace.jsonl"
    trace.write_text((await front.cli("calls", "--trace")).out)
    *lines, _ = map(json.loads, trace.read_text().splitlines())
    assert [round(line["crossdock"]["job"]["deadline_seconds"]) for line in lines] == [7200] * 5
    done = await run_cli(
        "simulate", "--policy", front.policy_file, "--interactive", trace, "--json"
    )
    result = done.json["results"]["crossdock"]
    assert (result["calls"], result["lines"], result["deadlines_met"]) == (1, 5, 1)
