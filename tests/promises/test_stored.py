"""Data that a release stored opens whole in this one."""

import json
import time

import pytest

from crossdock_policies.facts import Facts
from crossdock_policies.policy.load import PolicyError, load_policy
from crossdock_router.jobs.storage.queue import Queue
from crossdock_router.jobs.storage.records import escape_separators
from crossdock_router.store import keys
from crossdock_router.store.keys import FORMAT
from crossdock_router.store.redis import Redis
from promises import stored
from support.stack import collect, job_file, text_of
from support.waiting import until
from support.writer import Writer, answer_to

SPEND = {"1": (14, 0), "f84814f": (18, 27e-6), "2": (18, 27e-6)}
"""The tokens and dollars that each release had counted against the tenant's month."""
RELEASES = [path.stem.removeprefix("stored-") for path in sorted(stored.RELEASED.glob("stored-*"))]


def holds(now, then):
    """A later release may show more than an earlier one did, but nothing else."""
    if isinstance(then, dict):
        return {name: holds(now[name], then[name]) for name in then.keys() & now.keys()}
    if isinstance(then, list) and len(now) == len(then):
        return list(map(holds, now, then))
    return now


async def open_release(stack, monkeypatch, data, with_redis=True):
    for name, key in stored.KEYS.items():
        monkeypatch.setenv(name, key)
    redis = await stack.redis()
    connection = Redis(redis.url)
    await stored.restore(data, stack.blobs, connection if with_redis else None)
    await connection.close()
    return await stack.router(stored.rules(), redis, retention=stored.CENTURY)


def release(name):
    return json.loads((stored.RELEASED / f"stored-{name}.json").read_text())


def with_escapes(files):
    """Returns the files as they are served now: with line separators escaped and counted."""
    for entry in files.values():
        if entry[0]["purpose"] == "batch_output":
            entry[1] = escape_separators(entry[1].encode()).decode()
            entry[0]["bytes"] = len(entry[1].encode())
    return files


@pytest.mark.parametrize("with_redis", [True, False], ids=["both stores", "blobs alone"])
@pytest.mark.parametrize("name", RELEASES)
async def test_it_reads_the_same_and_its_unfinished_jobs_finish(
    stack, engine, monkeypatch, name, with_redis
):
    data = release(name)
    then, ids = data["in_blobs"], data["ids"]
    front = await open_release(stack, monkeypatch, data, with_redis)
    web, sdk = front.client_for("web-key"), front.openai_for("web-key")

    async def is_rebuilt():
        listed = [await collect(sdk.batches.list()), await collect(sdk.files.list())]
        return list(map(len, listed)) == [len(then["jobs"]), len(then["files"])]

    await until(lambda: json.loads((stack.blobs / "store.json").read_text())["format"] == FORMAT)
    await until(is_rebuilt)
    with_escapes(then["files"])
    assert holds(await stored.in_blobs(front), then) == then
    for version in then["policy"].values():
        assert load_policy(version["text"], "stored").tenants["infra"].admin
    now = await stored.in_redis(front, data["at"])
    if with_redis:
        assert holds(now, data["in_redis"]) == data["in_redis"]
    if with_redis or name != "1":  # The first release kept its totals only in Redis.
        assert now["ledger"] == data["in_redis"]["ledger"]
        month = await front.router._totals.read([keys.month_usage(data["at"])])
        assert month == [{"web": pytest.approx(SPEND[name])}]
    is_durable = name not in ("1", "f84814f")  # Those releases had these only in Redis.
    if is_durable:
        assert now["drained"] == ["gpu"]
    if (with_redis or is_durable) and "kept" in ids:
        assert (await sdk.responses.retrieve(ids["kept"])).output_text == "kept"
    assert (await sdk.responses.retrieve(ids["response"])).output_text == "later"
    again = await web.submit_job(job_file(["één", "reject"]), idempotency_key="once", eval=True)
    assert again.id == ids["once"]

    engine.release.set()
    writer = await stack.engine(Writer, token=0, models=["writer"])
    await front.apply(stored.rules(engine, writers=[writer]), key="infra-key")
    await front.admin("DrainPool", key="infra-key", pool="gpu", drain=False)
    unfinished = {
        "paused": ["first", "hold on", "hold fast"],
        "odd": ["kept", "hold"],
        "cut": [answer_to(stored.LONG_PROMPT)],
    }
    for kind in unfinished.keys() & ids.keys():
        await web.resume_job(ids[kind])
        assert (await web.wait_for_job(ids[kind], timeout=60)).status == "completed"
        results, before = await collect(web.results(ids[kind])), then["jobs"][ids[kind]]["results"]
        assert list(map(text_of, results)) == unfinished[kind]
        assert results[: len(before)] == before
        file = await sdk.files.retrieve((await sdk.batches.retrieve(ids[kind])).output_file_id)
        output = await sdk.files.content(file.id)
        assert (len(output.content), len(output.text.splitlines())) == (file.bytes, len(results))
    assert {seen.prompt for seen in engine.seen} <= {"hold", "hold fast", "hold on"}
    assert len(engine.seen) == 2 + ("odd" in ids)


async def test_the_first_releases_jobs_are_measured_and_count_against_their_tenant(
    stack, monkeypatch
):
    data = release("1")
    front = await open_release(stack, monkeypatch, data)
    await until(lambda: front.router.migration.is_done)
    redis, job_id = front.router.redis, data["ids"]["paused"][6:]
    job = await Queue(redis).get(job_id)
    assert job.plan.input_bytes == len(data["blobs"][keys.job_blob(job_id, "input")])
    assert await redis.command("SMEMBERS", keys.open_jobs("web")) == [job_id.encode()]
    assert await redis.command("HLEN", keys.stored_bytes("web")) > len(data["in_blobs"]["jobs"])


async def test_an_absurd_count_that_a_release_stored_breaks_no_report(stack, monkeypatch):
    data, now = release("f84814f"), time.time()
    account = json.dumps(["work", "gpu", "", "parrot", "interactive", "", "web", "", []])
    hour, month = int(now // keys.HOUR), keys.month_usage(now).period
    data["redis"] += [
        ["HSET", f"{keys.PREFIX}ledger:hour:{hour}", account, f"[3,{2**64 - 1},5,1.5,1e13]"],
        ["HSET", f"{keys.PREFIX}tokens:{month}", "web", f"[{2**64},1e13]"],
    ]
    front = await open_release(stack, monkeypatch, data)
    report = await front.admin("GetReport", key="infra-key")
    assert sum(row.requests for row in report.rows) >= 3
    assert max(row.prompt_tokens for row in report.rows) < 1000
    (usage,) = await front.router._totals.read([keys.month_usage(now)])
    assert usage["web"][0] < 1000


async def test_the_migration_waits_for_old_replicas_and_keeps_what_they_spend(stack, monkeypatch):
    data = release("f84814f")
    month = keys.month_usage(data["at"])
    data["redis"].append(["HSET", keys.REPLICAS, "old", f"{time.time() + 600} {{}}"])
    front = await open_release(stack, monkeypatch, data)
    router = front.router
    await router.migration.run()
    assert json.loads((stack.blobs / "store.json").read_text())["format"] == 1
    await router.redis.command("HSET", f"{keys.PREFIX}tokens:{month.period}", "web", "[5000,2]")
    await router.redis.command("HDEL", keys.REPLICAS, "old")
    await until(lambda: router.migration.is_done)
    assert await router._totals.read([month]) == [{"web": (5000, 2)}]


async def test_old_responses_and_drains_work_during_an_upgrade_and_then_outlive_redis(
    stack, monkeypatch
):
    data = release("f84814f")
    data["redis"].append(["HSET", keys.REPLICAS, "old", f"{time.time() + 600} {{}}"])

    async def read(front):
        responses, kept = front.openai_for("web-key").responses, data["ids"]["kept"]
        items = await collect(responses.input_items.list(kept))
        return await responses.retrieve(kept), items, front.router.endpoints.drained

    front = await open_release(stack, monkeypatch, data)
    response, items, drained = before = await read(front)
    assert (response.output_text, items[0].content[0].text, drained) == ("kept", "kept", {"gpu"})
    await front.router.redis.command("HDEL", keys.REPLICAS, "old")
    await until(lambda: front.router.migration.is_done)
    for pattern in ("item:*", "response:*"):
        assert await front.router.redis.command("KEYS", keys.PREFIX + pattern) == []
    await front.stop()
    fresh = await stack.router(stored.rules(), await stack.redis(), retention=stored.CENTURY)
    assert await read(fresh) == before


@pytest.mark.parametrize("given", [None, ["gpu", "writer"]])
async def test_a_stored_rule_that_needed_a_former_tag_keeps_its_pools(stack, monkeypatch, given):
    data, rules = release("f84814f"), stored.rules()
    rules["pools"]["gpu"]["features"] = ["tools"]
    rules["classify"] = [{"name": "r", "when": "true", "needs": ["tools"], "pools": given}]
    path = max(path for path in data["blobs"] if path.startswith("policy/"))
    version = json.loads(data["blobs"][path]) | {"text": json.dumps(rules), "at": time.time() + 600}
    data["blobs"][path] = json.dumps(version)
    front = await open_release(stack, monkeypatch, data, with_redis=False)
    assert front.router.live.current.classifier.classify(Facts(model="m")).pools == {"gpu"}
    with pytest.raises(PolicyError, match=r"give the rule `pools: \[gpu\]`"):
        load_policy(version["text"], "file")
