import asyncio
import inspect
import io
import subprocess
import sys

import pytest

from crossdock import AsyncClient, Client, CrossdockError
from crossdock.v1.inference_pb2 import Tool
from support.engine import MODEL
from support.stack import job_file, text_of
from support.waiting import free_port, until


def test_the_client_imports_none_of_the_server():
    code = "import sys, crossdock; print(*{name.partition('.')[0] for name in sys.modules})"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "grpc" in loaded
    assert not loaded & {"crossdock_router", "crossdock_policies", "redis", "pydantic", "torch"}


def test_both_clients_offer_the_same_methods_and_arguments():
    def offers(kind):
        methods = inspect.getmembers(kind, inspect.isfunction)
        return {n: list(inspect.signature(m).parameters) for n, m in methods if n[0] != "_"}

    assert offers(Client) == offers(AsyncClient)


async def test_the_blocking_client_generates_and_runs_jobs(front, tmp_path):
    path = tmp_path / "job.jsonl"
    path.write_bytes(job_file(["from a path"]))

    def use():
        with Client(front.grpc) as client:
            assert client.generate("hi there").text == "hi there"
            assert "".join(r.text for r in client.stream_generate(prompt="a b")) == "a b"
            assert list(client.embed("abc", model=MODEL).embeddings[0].values) == [3, 0.5]
            jobs = [client.submit_job(file) for file in (path, io.BytesIO(job_file(["a stream"])))]
            assert [client.wait_for_job(job.id).status for job in jobs] == ["completed"] * 2
            assert [text_of(r) for r in client.results(jobs[0].id)] == ["from a path"]
            assert [job.id for job in client.list_jobs()] == [jobs[1].id, jobs[0].id]
            assert [found.name for found in client.list_pools()] == ["gpu", "tpu"]
            with pytest.raises(FileNotFoundError):
                client.submit_job(tmp_path / "missing.jsonl")

    await asyncio.to_thread(use)


async def test_leaving_a_stream_early_stops_the_engine(front, engine):
    engine.token = 0.05
    with Client(front.grpc) as client:
        stream = client.stream_generate("word " * 2000)
        await asyncio.to_thread(next, stream)
        stream.close()
        await until(lambda: engine.aborted == 1)


async def test_a_file_that_fails_mid_read_raises_that_error_and_makes_no_job(front):
    class Failing(io.BytesIO):
        def read(self, size=-1):
            if data := super().read(size):
                return data
            raise OSError("the disk went away")

    with pytest.raises(OSError, match="went away"):
        await front.client.submit_job(Failing(job_file(["half"])))
    with Client(front.grpc) as client:
        with pytest.raises(OSError, match="went away"):
            await asyncio.to_thread(client.submit_job, Failing(job_file(["half"])))
        assert await asyncio.to_thread(lambda: list(client.list_jobs())) == []


def test_an_unreachable_server_is_named():
    address = f"127.0.0.1:{free_port()}"
    with Client(address) as client, pytest.raises(CrossdockError, match=address) as error:
        client.list_pools()
    assert error.value.unreachable


def test_an_http_url_is_refused_with_the_right_form():
    with pytest.raises(ValueError, match="HOST:PORT"):
        Client("http://127.0.0.1:8080")


@pytest.mark.parametrize(
    "argument",
    [
        {"max_tokens": 2**40},
        {"max_tokens": "many"},
        {"temperature": "hot"},
        {"labels": {"a": 1}},
        {"deadline": "2h"},
        {"deadline": float("nan")},
        {"lane": ["batch"]},
        {"options": {"a": object()}},
        {"tools": [{"nme": "f"}]},
        {"messages": [{"role": "user", "content": ["part"]}]},
        {"model": "\ud800"},
        {"temprature": 1},
        {"timeout": "soon"},
    ],
)
async def test_a_bad_argument_is_a_value_error_that_names_it(front, argument):
    with pytest.raises(ValueError, match=next(iter(argument))):
        await front.client.generate(**{"messages": "hi"} | argument)


async def test_the_other_methods_check_their_arguments_too(front):
    client = front.client
    for call in (
        client.get_job(5),
        client.embed([1.5]),
        client.submit_job(None),
        client.update_job("a", deadline="x"),
    ):
        with pytest.raises(ValueError, match=r"cannot be|file is"):
            await call


async def test_a_schema_keeps_its_order_and_a_reply_may_be_large(front, engine):
    names = list("qwertyuiop")
    schema = {"type": "object", "properties": {name: {} for name in names}}
    tools, options = [{"name": "f", "parameters": schema}], {"guided_json": schema, "id": 2**60 + 1}
    reply = await front.client.generate("x" * 2**23, tools=tools, options=options)
    assert len(reply.text) == 2**23
    body = engine.seen[0].body
    assert list(body["tools"][0]["function"]["parameters"]["properties"]) == names
    assert (list(body["guided_json"]["properties"]), body["id"]) == (names, 2**60 + 1)
    as_struct = Tool(name="f", parameters=schema | {"required": ["y", "e"]})
    await front.client.generate("hi", tools=[as_struct])
    assert (
        "".join(engine.seen[1].body["tools"][0]["function"]["parameters"]["properties"])
        == "yeiopqrtuw"
    )
