import os

import pytest
import uvloop
from hypothesis import HealthCheck, Phase, settings

# Accelerator and cloud libraries otherwise ask the cloud's metadata address who they are.
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("AWS_EC2_METADATA_DISABLED", "true")
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
# A developer's own settings must not point the tests at a real router or Redis.
for name in [name for name in os.environ if name.startswith(("CROSSDOCK_", "OTEL_"))]:
    del os.environ[name]

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.register_profile(
    "fuzz",
    settings.get_profile("seeded"),
    derandomize=False,
    max_examples=int(os.environ.get("FUZZ_EXAMPLES", 1)),
    print_blob=True,
    phases=[Phase.generate],  # damage is placed at random, so shrinking is slow and gains little
)
settings.load_profile("fuzz" if "FUZZ_EXAMPLES" in os.environ else "seeded")


def pytest_asyncio_loop_factories(config, item):
    return {"uvloop": uvloop.new_event_loop}


@pytest.fixture
async def stack(tmp_path):
    from support.stack import Stack

    async with Stack(tmp_path) as running:
        yield running


@pytest.fixture
async def engine(stack):
    return await stack.engine()


@pytest.fixture
async def tpu(stack):
    return await stack.engine()


@pytest.fixture
async def front(stack, engine, tpu):
    """A router whose pool gpu is `engine` and whose pool tpu is `tpu`."""
    from support.stack import policy

    return await stack.router(policy(engine, tpu))
