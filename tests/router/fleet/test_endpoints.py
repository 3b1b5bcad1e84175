import socket

import pytest
from aiohttp import web
from structlog.testing import capture_logs

from support.certificates import Certificates
from support.engine import MODEL, Engine, hangs_up_once
from support.stack import chat, job_file, policy, pool
from support.waiting import free_port, until


async def endpoints_of(front):
    return (await front.client.list_pools())[0].endpoints


async def test_a_hosted_api_is_reached_with_its_key_tls_and_prefix(stack, tmp_path, monkeypatch):
    monkeypatch.setenv("HOSTED_KEY", "sk-hosted")
    tls = Certificates(tmp_path)
    hosted = await stack.engine(tls=tls.server_context, prefix="/openai", key="sk-hosted")
    settings = {"engine": "openai", "key_env": "HOSTED_KEY"}
    front = await stack.router(policy(pool(f"{hosted.url}/v1", ca_file="ca.pem", **settings)))
    assert (await front.post(chat("hi"), authorization="Bearer callers-own")).status == 200
    assert hosted.seen[0].path == "/openai/v1/chat/completions"
    assert hosted.seen[0].headers["authorization"] == "Bearer sk-hosted"

    distrusting = await stack.router(policy(pool(hosted, **settings)))
    assert "certificate" in (await endpoints_of(distrusting))[0].problem.lower()


async def test_an_engine_that_comes_late_or_changes_models_is_found(stack):
    late = Engine()
    late.port = free_port()
    front = await stack.router(policy(pool(f"http://127.0.0.1:{late.port}")))
    assert await front.is_ready()
    assert (await front.post(chat("hi"))).status == 503
    job = await front.client.submit_job(job_file(["waits"]))
    assert "wait" in job.warnings[0]
    await late.start()
    stack.cleanup.push_async_callback(late.stop)
    assert (await front.client.wait_for_job(job.id)).completed == 1
    late.models.append("second")

    async def listed():
        return [model.id async for model in front.openai.models.list()] == [MODEL, "second"]

    await until(listed)


@pytest.mark.parametrize(("removal", "warnings"), [(None, 1), ("scale_down", 0)])
async def test_an_endpoint_that_stops_is_logged_unless_its_pod_is_being_removed(
    stack, removal, warnings
):
    engine = await stack.engine()
    front = await stack.router(policy(engine))
    (endpoint,) = front.router.endpoints.all()
    if removal:
        front.router.endpoints._removals[endpoint.pool, endpoint.url] = removal
    with capture_logs() as logs:
        await engine.stop()
        await until(lambda: not endpoint.healthy)
    assert [each["event"] for each in logs].count("endpoint_down") == warnings


async def test_a_connection_that_the_engine_closed_while_idle_is_replaced(front, engine):
    await front.post(chat("opens a connection"))
    engine.script = hangs_up_once(engine)
    assert (await front.post(chat("hi"))).status == 200


async def test_an_engine_that_stays_silent_past_its_timeout_fails_the_call(stack, engine):
    front = await stack.router(policy(pool(engine, timeout="1s")))
    response = await front.post(chat("hold"))
    assert response.status == 502
    assert "silent for 1 s" in (await response.json())["error"]["message"]


async def test_an_engines_own_gauges_are_shown(stack):
    class Measured(Engine):
        def add_routes(self, app):
            async def metrics(request):
                return web.Response(
                    text='vllm:num_requests_running{engine="0"} 3.0\n'
                    'vllm:num_requests_running{engine="1"} 4.0\nvllm:kv_cache_usage_perc 0.25\n'
                )

            super().add_routes(app)
            app.router.add_get("/metrics", metrics)

    front = await stack.router(policy(await stack.engine(Measured)))

    async def measured():
        (endpoint,) = await endpoints_of(front)
        return endpoint.HasField("engine_running") and endpoint

    endpoint = await until(measured)
    assert (endpoint.engine_running, endpoint.engine_kv_usage) == (7, 0.25)
    assert not endpoint.HasField("engine_waiting")


async def test_a_dns_name_is_a_pool_that_scales_to_zero_and_back(stack, engine, monkeypatch):
    second = Engine()
    second.port = engine.port
    await second.start("127.0.0.2")
    stack.cleanup.push_async_callback(second.stop)
    addresses = ["127.0.0.1", "127.0.0.2"]

    async def look_up(host, port):
        assert host == "workers.test"
        if not addresses:
            raise socket.gaierror(socket.EAI_NONAME, "no such name")
        return [(socket.AF_INET, 0, 0, "", (address, port)) for address in addresses]

    monkeypatch.setattr("crossdock_router.fleet.discovery.dns._addresses_of", look_up)
    stack.use_timings(dns_interval=0.1)
    front = await stack.router(policy(pool(f"dns+http://workers.test:{engine.port}")))
    assert [e.url for e in await endpoints_of(front)] == [engine.url, second.url]

    async def is_empty():
        return not await endpoints_of(front)

    async def needed():
        return (await (await front.request("GET", "/scale/gpu")).json()).get("endpoints")

    addresses.clear()
    await until(is_empty)
    assert await needed() == 0
    job = await front.client.submit_job(job_file(["waits"]))
    assert await until(needed) == 1
    addresses.append("127.0.0.2")
    assert (await front.client.wait_for_job(job.id)).completed == 1
    assert second.seen[0].headers["host"] == f"workers.test:{engine.port}"


async def test_a_real_name_is_resolved(stack, engine):
    front = await stack.router(policy(pool(f"dns+http://localhost:{engine.port}")))
    assert [(e.url, e.healthy) for e in await endpoints_of(front)] == [(engine.url, True)]
