"""The engines that the contract runs against: the fakes, the real ones, and any at ENGINE_URL."""

import asyncio
import os

import pytest
import uvloop

from contract.subject import Subject
from support import real_engines
from support.engine import Engine
from support.vendor_engines import Sglang, Vllm

FAKES = {"fake": Engine, "fake-vllm": Vllm, "fake-sglang": Sglang}
REAL = ("torch", "jax", "llamacpp", "transformers")
_CONTEXT = 8192  # no engine that starts here has more


async def _command(name):
    if name == "llamacpp":
        flags = ("--threads", "1", "--parallel", "2", "--ctx-size", "4096")
        return await real_engines.llama_command(*flags)
    if name == "transformers":
        return real_engines.transformers_command()
    return real_engines.worker_command(name, "--threads=1")


@pytest.fixture(
    scope="module",
    params=[
        *FAKES,
        *(pytest.param(name, marks=[pytest.mark.full, pytest.mark.timeout(1800)]) for name in REAL),
        "yours",
    ],
)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def real_url(name):
    """A real engine starts once for all the tests, so it has an event loop of its own."""
    if name not in REAL:
        yield None
        return

    async def running():
        async with real_engines.temporary_stack() as stack:
            engine = await real_engines.start_engine(
                stack, await _command(name), OMP_NUM_THREADS="1"
            )
            yield engine.url

    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        lifetime = running()
        yield runner.get_loop().run_until_complete(anext(lifetime))
        runner.get_loop().run_until_complete(lifetime.aclose())


@pytest.fixture
async def subject(name, real_url, stack):
    if name in FAKES:
        engine = await stack.engine(FAKES[name], token=0.01, context=_CONTEXT)
        # The plain fake names no dialect, and stands in for those that score prompts too.
        scoring = ("token_ids", "echo", "prompt_logprobs")
        found = Subject(engine.url, features=scoring if name == "fake" else (), context=_CONTEXT)
    elif name in REAL:
        dialect = name if name == "transformers" else None  # the others name themselves
        found = Subject(real_url, dialect, real_engines.MODEL, context=_CONTEXT)
    elif url := os.environ.get("ENGINE_URL"):
        found = Subject(
            url,
            os.environ.get("ENGINE"),
            os.environ.get("ENGINE_MODEL"),
            os.environ.get("ENGINE_KEY"),
            os.environ.get("ENGINE_FEATURES", "").split(),
            int(os.environ.get("ENGINE_CONTEXT") or 0),
        )
    else:
        pytest.skip("ENGINE_URL is not set")
    stack.cleanup.callback(found.origin.close)
    await found.identify()
    return found
