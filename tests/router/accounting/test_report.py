import pytest
import yaml

from crossdock_policies.policy.load import load_policy
from crossdock_router.accounting.report import build_report
from crossdock_router.limits import Limits
from crossdock_router.telemetry.sums import Account, Sums
from support.stack import chat, policy, pool

POLICY = load_policy(yaml.safe_dump(policy(pool(accelerator="gpu"), pool(accelerator="tpu"))), "p")


def work(pool_name, tokens, usd, kind="work", device=None, requests=20, **more):
    account = Account(kind, pool_name, device or pool_name, "m")
    return {account: Sums(requests, tokens, 0, slot_seconds=10, usd=usd, **more)}


def rows(report):
    return {
        (row.kind, row.group["pool"]): row.usd if row.HasField("usd") else None
        for row in report.rows
    }


def test_idle_and_preempted_cost_have_their_own_lines_and_reduce_the_savings():
    entries = work("gpu", 1000, 2.0) | work("gpu", 0, 0.5, "preempted") | work("tpu", 4000, 3.0)
    entries |= {Account("uptime", "gpu"): Sums(usd=6.0), Account("uptime", "tpu"): Sums(usd=4.0)}
    report = build_report(entries, ["pool"], POLICY, 0, 1)
    assert rows(report) == {
        ("work", "tpu"): 3.0,
        ("work", "gpu"): 2.0,
        ("preempted", "gpu"): 0.5,
        ("idle", "gpu"): 3.5,
        ("idle", "tpu"): 1.0,
    }
    assert report.total_usd == 10
    assert report.savings_usd == pytest.approx(4000 * 2.0 / 1000 - 4.0)


def test_savings_are_not_claimed_from_a_handful_of_calls():
    entries = work("gpu", 1000, 2.0, requests=3) | work("tpu", 4000, 3.0)
    report = build_report(entries, ["pool"], POLICY, 0, 1)
    assert report.total_usd == 5 and not report.HasField("savings_usd")


def test_a_missing_price_is_unknown_and_never_zero():
    entries = work("gpu", 1000, 2.0) | work("tpu", 4000, 0, unpriced=1, device="cpu")
    report = build_report(entries, ["pool"], POLICY, 0, 1)
    assert rows(report) == {("work", "gpu"): 2.0, ("work", "tpu"): None}
    assert not report.HasField("total_usd") and not report.HasField("savings_usd")
    assert list(report.notes) == [
        "Pool tpu has no price, so its cost is unknown.",
        "Pool tpu ran on cpu, though the policy says tpu.",
    ]


async def test_an_hourly_price_is_split_by_slot_time(stack):
    engine = await stack.engine(prefill=0.2)
    front = await stack.router(policy(pool(engine, usd_per_endpoint_hour=3600, max_concurrency=4)))
    await front.post(chat("hi"))
    used, idle = (await front.admin("GetReport")).rows
    assert used.slot_seconds >= 0.19
    assert (used.usd, idle.usd) == pytest.approx((used.slot_seconds / 4, idle.slot_seconds / 4))


async def test_a_label_that_is_unique_to_each_call_does_not_flood_the_ledger(stack, engine):
    front = await stack.router(policy(engine), limits=Limits(label_values=5))
    for number in range(20):
        await front.post(chat("hi", metadata={"trace": str(number), "team": "search"}))
    report = await front.admin("GetReport", by=["label:trace", "label:team"])
    found = {
        r.group["label:trace"]: (r.group["label:team"], r.requests)
        for r in report.rows
        if r.requests
    }
    assert len(found) == 6 and found["(other)"] == ("search", 15)


def test_a_moment_without_a_price_leaves_the_known_part_and_is_named():
    entries = work("gpu", 1000, 2.0, unpriced=3) | work("tpu", 10, 5.0)
    entries |= {Account("uptime", "gpu"): Sums(usd=6.0, unpriced=3.9)}
    report = build_report(entries, ["pool"], POLICY, 0, 1)
    assert report.known_usd == 11 and not report.HasField("total_usd")
    assert [(row.group["pool"], row.known_usd) for row in report.rows] == [
        ("tpu", 5),
        ("gpu", 2),
        ("gpu", 4),
    ]
    assert list(report.notes) == [
        "Pool gpu had no price for 4s of endpoint time and 3 attempts, so that cost is unknown."
    ]
