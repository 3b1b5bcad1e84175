"""A few answers cut at every event on a torch worker. `outside/test_parsers.py` cuts them all."""

import aiohttp
import pytest

from backends.worker.serving import served
from crossdock_backends.worker.loading import load_model
from crossdock_backends.worker.settings import Settings
from support.cut_answers import Outcome, cases_for, check_resuming, cut_everywhere, faults
from support.cutting import GENERATE, TOKEN_API, CuttingProxy
from support.engine import MODEL
from support.parsers import PARSERS, write_parrot

CASES = {case.name: case for case in cases_for(PARSERS["worker"])}
WITH_API = [
    CASES[name] for name in ("stop string", "logprobs", "a < b with tools", "one tool call")
]
WITHOUT = [
    CASES[name]
    for name in ("multi-byte characters", "max_tokens", "return_token_ids", "completion")
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parrot")
    write_parrot(folder, WITH_API + WITHOUT)
    return load_model(Settings("torch", str(folder), "cpu", served_name=MODEL, kv_tokens=8192))


@pytest.fixture
async def url(model):
    async with served(model) as worker:
        yield worker.url


async def test_the_proxy_cuts_one_stream_and_spares_probes(stack, url):
    body = {"token_ids": [5], "sampling_params": {"max_tokens": 6}, "stream": True}
    body["sampling_params"] |= {"ignore_eos": True, "stream_interval": 8}

    async def generate(**headers):
        async with stack.session.post(
            proxy.urls[0] + GENERATE, json=body, headers=headers
        ) as reply:
            return (await reply.read()).count(b"token_ids")

    async with CuttingProxy(url, every_token=True) as proxy:
        proxy.cut_after = 2
        assert await generate(**{"x-request-id": "crossdock-test"}) == 6
        with pytest.raises(aiohttp.ClientPayloadError):
            await generate()
        proxy.every_token = False
        assert await generate() == 2
        assert [len(seen.events) for seen in proxy.seen if seen.was_cut] == [2]
        proxy.token_api = False
        for path in TOKEN_API:
            async with stack.session.post(proxy.urls[0] + path, json=body) as reply:
                assert reply.status == 403


async def test_with_the_token_api_cut_answers_resume_and_none_differs(stack, url):
    trials = await cut_everywhere(stack, url, "crossdock", WITH_API, token_api=True)
    assert faults(trials) == []
    check_resuming(trials)


async def test_without_the_token_api_plain_text_resumes_on_its_only_endpoint(stack, url):
    trials = await cut_everywhere(stack, url, "crossdock", WITHOUT, token_api=False, endpoints=1)
    assert faults(trials) == []
    resumed = {trial.case.name for trial in trials if trial.outcome is Outcome.RESUMED}
    assert resumed == {case.name for case in WITHOUT}
