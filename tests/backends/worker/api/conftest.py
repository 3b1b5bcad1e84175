import dataclasses

import pytest

from backends.worker.driving import PaperDecoder
from backends.worker.serving import served
from crossdock_backends.worker.generator import Generator


@pytest.fixture(scope="session")
def llama(load):
    return load("torch", "llama", step_tokens=64)


@pytest.fixture
async def worker(llama):
    async with served(llama) as serving:
        yield serving


@pytest.fixture
def decoder():
    return PaperDecoder(kv_pages=4096)


@pytest.fixture
async def paper_worker(llama, decoder):
    """A worker whose decoder the test can pause, and whose answers may be very long."""
    model = dataclasses.replace(llama, stepper=Generator(decoder), max_model_len=60_000)
    async with served(model) as serving:
        yield serving
        decoder.unpaused.set()
