import json

import yaml

from support.stack import chat, policy, pool, run_cli
from support.waiting import free_port

NOWHERE = {"CROSSDOCK_SERVER": f"127.0.0.1:{free_port()}"}
RULE = {"name": "reports", "when": 'labels.team == "bi"', "lane": "batch"}


async def test_check_lists_every_error_and_needs_no_router(tmp_path):
    path = tmp_path / "policy.yaml"
    path.write_text(
        "version: 1\npools:\n  a: {accelerator: gpu, endpoints: [], max_concurency: 3}\n"
    )
    failed = await run_cli("policy", "check", path, **NOWHERE)
    assert failed.code == 1
    assert f"{path}:3:" in failed.err and "max_concurrency" in failed.err and "lanes" in failed.err
    assert len(json.loads((await run_cli("policy", "check", path, "--json")).out)["errors"]) == 2
    path.write_text(yaml.safe_dump(policy(pool(), pool(), batch={"pools": ["gpu"]})))
    warned = await run_cli("policy", "check", path, **NOWHERE)
    assert warned.code == 0 and "warning" in warned.err and "tpu" in warned.err


async def test_explain_names_the_rule_and_why_each_pool_is_dropped(stack, engine, tpu):
    rules = policy(engine, tpu, classify=[RULE])
    front = await stack.router(rules)
    found = (await front.cli("policy", "explain", "--label", "team=bi", "--json")).json
    assert (found["rule"], found["lane"]) == ("reports", "batch")
    assert [(p["name"], p["taken"]) for p in found["pools"]] == [("tpu", True), ("gpu", False)]
    assert "would be refused" in (await front.cli("policy", "explain", "--model", "gpt-9")).out
    offline = await run_cli(
        "policy", "explain", front.policy_file, "--service-tier", "flex", **NOWHERE
    )
    assert "Lane batch, by rule signal:flex" in offline.out


async def test_diff_replays_recent_calls_and_the_record_exports_as_a_trace(
    stack, engine, tpu, tmp_path
):
    priced = pool(engine, usd_per_endpoint_hour=6), pool(tpu, usd_per_endpoint_hour=2.7)
    front = await stack.router(policy(*priced))
    for number in range(10):
        team = "team=bi" if number < 3 else "team=web"
        await front.post(
            chat("secret words", stream=True), x_crossdock_labels=team, x_api_key="sk-1"
        )
    edited = stack.write_policy(policy(*priced, classify=[RULE]))
    shown = (await front.cli("policy", "diff", edited)).out
    assert "reports" in shown and "3 of 10 recent calls would move" in shown
    assert "3 from interactive/gpu to batch/tpu" in shown

    record = (await front.cli("calls", "--json")).out
    assert len(json.loads(record)) == 10 and "secret" not in record and "sk-1" not in record
    trace = tmp_path / "trace.jsonl"
    trace.write_text((await front.cli("calls", "--trace")).out)
    assert (await run_cli("simulate", "--policy", edited, "--interactive", trace)).code == 0


async def test_apply_history_show_and_rollback(stack, front, engine, tpu):
    edited = stack.write_policy(policy(engine, tpu, classify=[RULE]))
    applied = await front.cli("policy", "apply", edited, "--if-version", "1", "-m", "BI can wait")
    assert applied.out.startswith("Version 2 is live.")
    again = await front.cli("policy", "apply", edited, "--if-version", "1")
    assert again.code == 0 and "No changes" in again.out
    stale = await front.cli("policy", "apply", front.policy_file, "--if-version", "1")
    assert stale.code == 1 and "is version 2" in stale.err
    assert (await front.cli("policy", "rollback", "--json")).json["version"] == 3
    assert (await front.cli("policy", "show")).out == front.policy_file.read_text()
    history = (await front.cli("policy", "history")).out
    assert "BI can wait" in history and "back to version 1" in history
