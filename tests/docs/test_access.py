"""Walks every HTTP route and gRPC method against the table in docs/access.md."""

import re
from fnmatch import fnmatchcase
from pathlib import Path

import grpc
import pytest
from google.protobuf import descriptor_pool, message_factory
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from support.engine import MODEL
from support.stack import chat, job_file, keyed, policy

PAGE = (Path(__file__).parents[2] / "docs" / "access.md").read_text()
ROWS = [line.strip("| ").split(" | ") for line in PAGE.splitlines() if line.startswith("| ")][1:]
TABLE = {name: row[2:] for row in ROWS for name in re.findall("`(.*?)`", row[1])}
KEYS = (None, "other", "admin")  # one for each column
GRPC_STATUSES = {"UNAUTHENTICATED": 401, "PERMISSION_DENIED": 403, "NOT_FOUND": 404}


@pytest.fixture
async def front(stack, engine):
    tenants = {
        name: keyed(name, admin=name == "admin") for name in ("owner", "other", "admin", "monitor")
    }
    tenants["monitor"]["monitor"] = True
    return await stack.router(policy(engine, tenants=tenants))


async def owners_things(front):
    sdk, client = front.openai_for("owner"), front.client_for("owner")
    file = await sdk.files.create(file=("a.jsonl", job_file(["secret"])), purpose="batch")
    job = await client.submit_job(job_file(["secret"]))
    response = await sdk.responses.create(model=MODEL, input="secret", background=True)
    await client.wait_for_job(job.id)
    return {"files": file.id, "batches": job.id, "responses": response.id}


async def check(name, call, things):
    """`call` gives a status as HTTP has it, and all that was said."""
    patterns = [name] if name in TABLE else [each for each in TABLE if fnmatchcase(name, each)]
    (row,) = {tuple(TABLE[pattern]) for pattern in patterns}
    is_list = name in ("GET /v1/files", "GET /v1/batches", "Jobs.ListJobs")
    may_monitor = row[0] == "yes" or name in ("GET /metrics", "GET /scale/{}")
    assert ((await call("monitor"))[0] != 403) == may_monitor, name
    for key, allowed in zip(KEYS, row, strict=True):
        status, said = await call(key)
        if allowed == "no":
            assert status == (403 if key else 401), (name, key)
        elif is_list:
            shown = any(thing in said for thing in things.values())
            assert (status, shown) == (200, allowed == "all"), (name, key)
        elif allowed == "own":
            assert status == 404 and "secret" not in said, (name, key)
        else:
            assert status not in (401, 403, 500), (name, key, said)
            assert allowed == "yes" or status != 404, (name, key, said)


def unused(patterns, names):
    return [p for p in patterns if not any(fnmatchcase(name, p) for name in names)]


@pytest.mark.parametrize("prefix", ["", "/batch"])
async def test_every_http_route(front, prefix):
    things, table, names = await owners_things(front), front.router.http.handler.__self__, []
    routes = [
        (method, route.path)
        for methods in [*table._exact.values(), *table._patterns.values()]
        for method, route in methods.items()
    ]
    for method, path in sorted(routes, key=lambda route: route[0] == "DELETE"):
        kind = path.removeprefix("/v1/").partition("/")[0]
        target = re.sub("{.*}", things.get(kind, MODEL if kind == "models" else "gpu"), path)
        target = prefix + target if path.startswith("/v1/") else target
        body = {
            "batches": {"input_file_id": things["files"], "endpoint": "/v1/chat/completions"},
            "chat": chat("hi"),
            "messages": chat("hi", max_tokens=1),
            "completions": {"model": MODEL, "prompt": "hi"},
            **{name: {"model": MODEL, "input": "hi"} for name in ("responses", "embeddings")},
        }.get(kind, [])  # the fake engine has no such route, and a 400 also shows a way in

        async def call(key, method=method, target=target, body=body):
            headers = {"authorization": f"Bearer {key}"} if key else {}
            sent = body if method == "POST" else None
            answer = await front.request(method, target, headers=headers, json=sent)
            return answer.status, answer.content_bytes.decode()

        if method == "HEAD":
            for key in KEYS:
                assert await call(key) == ((await call(key, "GET"))[0], ""), (path, key)
        else:
            names.append(f"{method} {path}")
            await check(names[-1], call, things)
    assert unused([pattern for pattern in TABLE if " " in pattern], names) == []


async def test_every_grpc_method(front):
    things, names = await owners_things(front), []
    async with grpc.aio.insecure_channel(front.grpc) as channel:
        ask = reflection_pb2.ServerReflectionRequest(list_services="")
        listing = reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo([ask])
        (reply,) = [reply async for reply in listing]
        for listed in reply.list_services_response.service:
            service = descriptor_pool.Default().FindServiceByName(listed.name)
            for method in service.methods:
                request = message_factory.GetMessageClass(method.input_type)()
                if "id" in method.input_type.fields_by_name:
                    request.id = things["batches"]
                if method.name == "UpdateJob":
                    request.deadline.seconds = 60

                async def call(key, path=f"/{listed.name}/{method.name}", request=request):
                    metadata = (("authorization", f"Bearer {key}"),) if key else ()
                    rpc = channel.unary_stream(path)(request.SerializeToString(), metadata=metadata)
                    try:
                        return 200, repr(await rpc.read())
                    except grpc.aio.AioRpcError as error:
                        return GRPC_STATUSES.get(error.code().name, 400), error.details()
                    finally:
                        rpc.cancel()

                names.append(f"{service.name}.{method.name}")
                await check(names[-1], call, things)
    assert unused([pattern for pattern in TABLE if " " not in pattern], names) == []


async def test_a_stored_response_is_its_tenants_alone(front):
    stored = await front.openai_for("owner").responses.create(model=MODEL, input="secret")
    path, going_on = f"/v1/responses/{stored.id}", {"input": "a", "previous_response_id": stored.id}
    for key, statuses in (("other", (404, 400)), ("admin", (404, 400)), ("owner", (200, 200))):
        headers = {"authorization": f"Bearer {key}"}
        assert (await front.post(going_on, "/v1/responses", **headers)).status == statuses[1]
        for method, target in (("GET", path), ("GET", f"{path}/input_items"), ("DELETE", path)):
            assert (await front.request(method, target, headers=headers)).status == statuses[0]


async def test_an_idempotency_key_never_finds_another_tenants_job(front):
    ids = {
        (await front.client_for(key).submit_job(job_file(["a"]), idempotency_key="same")).id
        for key in ("owner", "other", "admin")
    }
    assert len(ids) == 3


async def test_metrics_hold_no_prompt_or_label(front):
    body = chat("secret")
    await front.post(body, authorization="Bearer owner", x_crossdock_labels="team=secret")
    key = {"authorization": "Bearer monitor"}
    text = (await front.request("GET", "/metrics", headers=key)).content_bytes.decode()
    assert 'tenant="owner"' in text and "secret" not in text


async def test_a_tenant_cannot_learn_of_a_model_that_it_may_not_use(stack, engine):
    private = await stack.engine(models=["private"])
    tenants = {"a": keyed("a", pools=["gpu"])}
    front = await stack.router(policy(engine, private, tenants=tenants))
    key, asked = {"authorization": "Bearer a"}, chat("hi", model="private")
    assert b"private" not in (await front.request("GET", "/v1/models", headers=key)).content_bytes
    assert (await front.post(asked, "/v1/messages/count_tokens", **key)).status == 404
