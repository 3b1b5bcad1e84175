"""Connections that show no key cannot lock out those that do."""

import asyncio
import contextlib
import resource

from support.stack import keyed, policy
from support.waiting import until

ADMIN = {"admin": keyed("admin", admin=True)}
PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes([0, 0, 0, 4, 0, 0, 0, 0, 0])


async def test_idle_grpc_connections_make_way_for_an_admin(stack, engine):
    files = min(512, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
    share = files // 4
    front = await stack.router_process(
        policy(engine, tenants=ADMIN), through=["prlimit", f"--nofile={files}"]
    )
    early = front.client_for("admin")
    job = await early.submit_job(b'{"q": "hold"}', model="parrot", prompt_field="q")
    watching = aiter(early.watch_job(job.id))
    await anext(watching)
    host, port = front.grpc.split(":")

    async def idle():
        reader, writer = await asyncio.open_connection(host, port)
        stack.cleanup.callback(writer.close)
        writer.write(PREFACE)
        with contextlib.suppress(ConnectionError):
            await reader.read()

    idlers = [asyncio.create_task(idle()) for _ in range(2 * share)]
    await until(lambda: sum(not idler.done() for idler in idlers) <= share // 2)
    assert (await front.cli("pools", CROSSDOCK_API_KEY="admin")).code == 0
    engine.release.set()
    assert [seen async for seen in watching][-1].status == "completed"  # on its old connection
    for idler in idlers:
        idler.cancel()
