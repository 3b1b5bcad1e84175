import asyncio

import grpc
import openai
import pytest

from crossdock import AsyncClient, CrossdockError
from crossdock_router.errors import StartupError
from crossdock_router.settings import Address
from support.certificates import Certificates
from support.engine import MODEL
from support.stack import chat, collect, job_file, keyed, policy, pool
from support.waiting import until


@pytest.fixture
def tenants(tmp_path, monkeypatch):
    monkeypatch.setenv("SEARCH_KEY", "sk-search")
    (tmp_path / "evals.key").write_bytes(b"\xef\xbb\xbfsk-evals\r\n")
    return {
        "search": {"key_env": "SEARCH_KEY"},
        "evals": {"key_file": "evals.key", "lane": "batch"},
        "infra": keyed("sk-infra", admin=True),
    }


@pytest.fixture
async def front(stack, engine, tpu, tenants):
    return await stack.router(policy(engine, tpu, tenants=tenants))


async def test_each_kind_of_key_works_and_none_reaches_an_engine(front, engine, tpu):
    for key in ("sk-search", "sk-evals", "sk-infra"):
        await front.openai_for(key).chat.completions.create(**chat("hi"))
        await front.client_for(key).generate("hi", lane="interactive")
    assert (len(engine.seen), len(tpu.seen)) == (4, 2), "evals cannot hint out of its lane"
    assert "sk-" not in repr(engine.seen + tpu.seen)


@pytest.mark.parametrize(
    "header", [{}, {"authorization": "Bearer sk-searc"}, {"authorization": "x"}]
)
async def test_without_a_right_key_every_route_is_closed(front, header):
    for method, path in (
        ("POST", "/v1/chat/completions"),
        ("GET", "/v1/models"),
        ("GET", "/batch/v1/files"),
        ("GET", "/v1/batches"),
        ("GET", "/v1/responses/resp_1"),
    ):
        assert (await front.request(method, path, headers=header)).status == 401
    for call in (front.client.generate("hi"), front.client.submit_job(job_file(["hi"]))):
        with pytest.raises(CrossdockError) as error:
            await call
        assert error.value.status is grpc.StatusCode.UNAUTHENTICATED
    assert await front.is_ready()


async def test_a_tenant_sees_only_its_own_jobs_and_files(front):
    owner, other, admin = map(front.client_for, ("sk-search", "sk-evals", "sk-infra"))
    job = await owner.wait_for_job((await owner.submit_job(job_file(["secret"]))).id)
    sdk = front.openai_for("sk-evals")
    batch = await front.openai_for("sk-search").batches.retrieve(job.id)
    later = await front.openai_for("sk-search").responses.create(
        model=MODEL, input="hi", background=True
    )
    for call in (other.get_job, other.cancel_job, other.pause_job, other.retry_job):
        with pytest.raises(CrossdockError, match="no job"):
            await call(job.id)
    with pytest.raises(CrossdockError, match="no job"):
        await collect(other.results(job.id))
    for call in (
        sdk.files.content(batch.output_file_id),
        sdk.files.delete(batch.input_file_id),
        sdk.responses.retrieve(later.id),
        sdk.batches.create(
            input_file_id=batch.input_file_id, endpoint=batch.endpoint, completion_window="24h"
        ),
    ):
        with pytest.raises(openai.NotFoundError):
            await call
    assert await collect(other.list_jobs()) == await collect(sdk.files.list()) == []
    assert [found.tenant for found in await collect(admin.list_jobs())] == ["search"]


@pytest.mark.parametrize(
    "name", ["ListPools", "DrainPool", "GetPolicy", "ApplyPolicy", "RollbackPolicy"]
)
async def test_admin_calls_need_an_admin_key(front, name):
    with pytest.raises(CrossdockError) as error:
        await front.admin(name, key="sk-search")
    assert error.value.status is grpc.StatusCode.PERMISSION_DENIED


async def test_the_fleets_hourly_report_needs_an_admin_key(front):
    with pytest.raises(CrossdockError) as error:
        await front.admin("GetReport", key="sk-search", hour=1)
    assert error.value.status is grpc.StatusCode.PERMISSION_DENIED


async def test_a_rotated_key_file_takes_effect(front, tmp_path):
    (tmp_path / "evals.key").write_text("sk-new")
    await front.router.live.reread_secrets()
    assert (await front.post(chat("hi"), authorization="Bearer sk-new")).status == 200
    assert (await front.post(chat("hi"), authorization="Bearer sk-evals")).status == 401


async def test_a_missing_or_shared_key_stops_the_start(stack, engine, tenants):
    twin = keyed("sk-search")
    tenants |= {"twin": twin, "lost": {"key_env": "NOT_SET"}}
    with pytest.raises(StartupError, match=r"(?s)NOT_SET is empty or not set.*same key as search"):
        await stack.router(policy(engine, tenants=tenants))


async def test_without_tenants_the_router_stays_on_loopback(stack, engine):
    with pytest.raises(StartupError, match="--allow-anonymous"):
        await stack.router(policy(engine), http=Address("0.0.0.0", 0))


async def test_both_ports_speak_tls(stack, engine, tmp_path):
    tls = Certificates(tmp_path)
    front = await stack.router(policy(engine), tls_cert=tls.cert, tls_key=tls.key)
    async with AsyncClient(f"grpcs://{front.grpc}", ca_file=tls.ca) as client:
        assert (await client.generate("hi")).text == "hi"
    front.url = front.url.replace("http:", "https:")
    body = chat("over TLS", stream=True)
    response = await front.request(
        "POST", "/v1/chat/completions", json=body, ssl=tls.client_context
    )
    assert response.content_bytes.endswith(b"data: [DONE]\n\n")
    with pytest.raises(CrossdockError):
        await front.client.generate("in the clear")


async def test_a_token_limit_holds_across_replicas(stack, engine, tenants):
    tenants["search"]["tokens_per_month"] = 50
    redis, rules = await stack.redis(), policy(engine, tenants=tenants)
    first, second = [await stack.router(rules, redis) for _ in range(2)]
    key = {"authorization": "Bearer sk-search"}
    assert (await first.post(chat("word " * 40), **key)).status == 200
    refused = await first.post(chat("hi"), **key)
    assert (refused.status, (await refused.json())["error"]["code"]) == (429, "token_limit")

    async def second_knows():
        return (await second.post(chat(""), **key)).status == 429

    await until(second_knows)
    client = second.client_for("sk-search")
    job = await client.submit_job(job_file(["waits"]))

    async def waits():
        return "limit" in (await client.get_job(job.id)).waiting

    await asyncio.wait_for(until(waits), 10)
    assert (await second.post(chat("hi"), authorization="Bearer sk-infra")).status == 200


async def test_a_tenant_replaces_a_key_and_keeps_its_jobs(front, engine, tpu, tenants, monkeypatch):
    job = await front.client_for("sk-search").submit_job(job_file(["mine"]))
    monkeypatch.setenv("NEXT_KEY", "sk-next")
    for names, old_status in ((["SEARCH_KEY", "NEXT_KEY"], 200), (["NEXT_KEY"], 401)):
        tenants["search"] = {"keys": [{"key_env": name} for name in names]}
        await front.apply(policy(engine, tpu, tenants=tenants), key="sk-infra")
        assert (await front.post(chat("hi"), authorization="Bearer sk-search")).status == old_status
        assert (await front.client_for("sk-next").get_job(job.id)).tenant == "search"


async def test_a_budget_in_dollars_agrees_with_the_report(stack, engine, tenants):
    tenants["search"]["usd_per_month"] = "$0.50"
    priced = pool(engine, usd_per_million_tokens={"input": 10_000, "output": 30_000})
    front = await stack.router(policy(priced, tenants=tenants))
    replies = [await front.post(chat("a " * 5), authorization="Bearer sk-search") for _ in range(4)]
    assert [reply.status for reply in replies] == [200, 200, 200, 429]
    assert "$0.5 a month" in (await replies[-1].json())["error"]["message"]
    assert (await front.admin("GetReport", key="sk-infra")).total_usd == pytest.approx(0.6)


@pytest.mark.parametrize("fields", [{}, {"stream": True}, {"service_tier": "flex"}])
async def test_a_caller_who_hangs_up_is_billed(stack, engine, tenants, fields):
    tenants["search"]["tokens_per_month"] = 100
    front = await stack.router(policy(engine, tenants=tenants))
    key = {"authorization": "Bearer sk-search"}
    call = asyncio.create_task(front.post(chat("hold " * 100, **fields), **key))
    await until(lambda: engine.running)
    call.cancel()
    await until(lambda: engine.aborted)
    rows = (await front.admin("GetReport", key="sk-infra", by=["tenant"])).rows
    assert (rows[0].kind, rows[0].group["tenant"]) == ("work", "search")
    assert rows[0].prompt_tokens == 100
    assert (await front.post(chat("hi"), **key)).status == 429


async def test_one_tenants_labels_leave_room_for_anothers(front):
    for first in (0, 32):
        labels = {f"name-{n}": "x" for n in range(first, first + 32)}
        await front.client_for("sk-search").generate("hi", labels=labels)
    await front.client_for("sk-infra").generate("hi", labels={"team": "infra"})
    report = await front.admin("GetReport", key="sk-infra", by=["label:team"])
    assert "infra" in [row.group["label:team"] for row in report.rows]


async def test_each_tenant_has_a_salt_that_no_other_can_send(stack, engine, tenants):
    front = await stack.router(policy(engine, tenants=tenants, prefix_cache="per_tenant"))
    await front.post(chat("hi"), authorization="Bearer sk-search")
    client = front.client_for("sk-search")
    await client.wait_for_job((await client.submit_job(job_file(["hi"]))).id)
    theirs = engine.seen[0].body["cache_salt"]
    await front.post(chat("hi"), authorization="Bearer sk-infra")
    await front.post(chat("hi", cache_salt=theirs), authorization="Bearer sk-infra")
    salts = [seen.body["cache_salt"] for seen in engine.seen]
    assert salts[1] == theirs
    assert len(set(salts)) == 3


async def test_a_tenant_who_fills_the_batch_queue_makes_room_for_another(stack, engine, tenants):
    first = await stack.router(policy(pool(), batch={"max_queue": 4}, tenants=tenants))

    def call(front, key):
        headers = {"authorization": f"Bearer {key}", "x-crossdock-lane": "batch"}
        return asyncio.create_task(front.post(chat("hi"), **headers))

    async def queue_is_full():
        return first.router.slots.snapshot().lanes["batch"].waiting_callers == 4

    flood = [call(first, "sk-evals") for _ in range(4)]
    await until(queue_is_full)
    other = call(first, "sk-search")
    (refused,), waiting = await asyncio.wait([*flood, other], return_when=asyncio.FIRST_COMPLETED)
    assert refused in flood
    assert refused.result().status == 429
    await first.apply(policy(engine, tenants=tenants), key="sk-infra")
    assert [reply.status for reply in await asyncio.gather(*waiting)] == [200] * 4


async def test_the_ledger_and_limits_outlive_redis_and_the_router(stack, engine, tenants):
    tenants["search"]["tokens_per_month"] = 50
    redis, rules = await stack.redis(), policy(engine, tenants=tenants)
    key = {"authorization": "Bearer sk-search"}
    first = await stack.router(rules, redis)
    assert (await first.post(chat("word " * 40), **key)).status == 200
    await first.stop()
    second = await stack.router(rules, await stack.redis())
    assert (await second.post(chat("hi"), **key)).status == 429
    assert (await second.admin("GetReport", key="sk-infra")).rows[0].prompt_tokens == 40


async def test_the_monitor_port_serves_only_status_and_needs_no_key(stack, engine):
    tenants = {"a": keyed("a")}
    front = await stack.router(policy(engine, tenants=tenants), monitor=Address("127.0.0.1", 0))
    url = f"http://{front.router.monitor_address}"

    async def status(path, **headers):
        async with stack.session.get(url + path, headers=headers) as reply:
            return reply.status

    async def all_are_open():
        paths = "/healthz", "/readyz", "/metrics", "/scale/gpu"
        return [await status(path) for path in paths] == [200] * 4

    await until(all_are_open)
    for path in ("/v1/models", "/dashboard/state", "/"):
        assert await status(path, authorization="Bearer a") == 404


async def test_no_error_names_a_model_or_pool_that_the_tenant_may_not_use(stack):
    gpu = await stack.engine(models=["ours", "secret-one"])
    tpu = await stack.engine(models=["secret-two"])
    own = {"models": ["ours", "gone", "secret-two"], "pools": ["gpu"]}
    tenants = {"a": keyed("a") | own}
    front = await stack.router(policy(gpu, tpu, batch={"backfill": ["gpu"]}, tenants=tenants))
    key, said = {"authorization": "Bearer a"}, b""
    for model, headers in [("gone", {}), ("secret-two", {}), ("ours", {"x_crossdock_pool": "zz"})]:
        reply = await front.post(
            chat("hi", model=model), x_crossdock_lane="batch", **headers, **key
        )
        assert reply.status in (400, 404)
        said += reply.content_bytes
    with pytest.raises(CrossdockError) as refusal:
        await front.client_for("a").submit_job(job_file(["hi"], model="gone"))
    said += str(refusal.value).encode()
    assert b"ours" in said and b"secret-one" not in said and b"tpu" not in said
    assert (await front.client_for("a").generate("hi")).route.model == "ours"
