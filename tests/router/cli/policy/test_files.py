"""`crossdock policy init`."""

import pytest
import yaml
from aiohttp import web

from support.engine import Engine
from support.stack import run_cli
from support.waiting import free_port


class Loading(Engine):
    """It answers 503 to its first requests, as llama.cpp does while it loads a model."""

    refusals = 2

    async def list_models(self, request):
        if self.refusals:
            self.refusals -= 1
            return web.json_response({"error": {"message": "Loading model"}}, status=503)
        return web.json_response({"data": [{"id": "m", "owned_by": "llamacpp"}]})


def engine_of(done):
    assert done.code == 0, done.err
    return yaml.safe_load(done.out)["pools"]["gpu"]["engine"]


async def test_it_waits_for_any_endpoint_of_a_pool_to_start(stack):
    closed, loading = f"127.0.0.1:{free_port()}", await stack.engine(Loading)
    done = await run_cli("policy", "init", f"gpu={closed}", f"gpu={loading.url}")
    assert engine_of(done) == "llamacpp"
    assert "Waiting up to 1m" in done.err


@pytest.mark.parametrize("listens", [True, False])
async def test_it_writes_nothing_for_an_engine_that_does_not_start(stack, tmp_path, listens):
    url = (await stack.engine(Loading)).url if listens else f"127.0.0.1:{free_port()}"
    done = await run_cli("policy", "init", url, "--wait", "0", "--output", tmp_path / "p.yaml")
    assert done.code == 1 and "--engine" in done.err
    assert not (tmp_path / "p.yaml").exists()


async def test_an_engine_that_is_named_need_not_be_running():
    done = await run_cli("policy", "init", f"gpu=127.0.0.1:{free_port()}", "--engine", "sglang")
    assert engine_of(done) == "sglang"


async def test_an_api_that_wants_a_key_is_not_waited_for(stack):
    done = await run_cli("policy", "init", f"gpu={(await stack.engine(key='k')).url}")
    assert engine_of(done) == "openai" and "answered 401" in done.err
