import pytest

from support.kubernetes.sandbox import Sandbox


@pytest.fixture(scope="module")
def sandbox(request):
    """A module's tests share one cluster, which its `install(cluster)` prepares."""
    with Sandbox() as running:
        running.run(request.module.install)
        yield running
