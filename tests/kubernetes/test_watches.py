"""The router's copy of the cluster's objects, when a watch of the real API server goes wrong."""

import asyncio
import contextlib
from unittest import mock

import pytest
from lightkube import AsyncClient, KubeConfig

from crossdock_router.fleet.discovery.kubernetes import Kubernetes, Mirror
from crossdock_router.fleet.discovery.objects import Deployment
from support.kubernetes.sandbox import in_cluster
from support.waiting import until

pytestmark = pytest.mark.full


async def install(cluster):
    """Restarts the API server, which then knows no change from before its start."""
    cluster.control_plane.stop()
    await cluster.control_plane.start()


@contextlib.asynccontextmanager
async def mirror_of_deployments(cluster, first_watch):
    """`first_watch` wraps the client's `watch`, for its first call only."""
    client = AsyncClient(KubeConfig.from_file(cluster.control_plane.kubeconfig))
    real, wrappers = client.watch, [first_watch]

    def watch(*arguments, **options):
        return (wrappers.pop()(real) if wrappers else real)(*arguments, **options)

    client.watch = watch
    with mock.patch.object(Kubernetes, "_connect", return_value=client):
        mirror = Mirror(Kubernetes(), Deployment, lambda: None)
        following = asyncio.create_task(mirror.follow())
        try:
            yield mirror
        finally:
            following.cancel()
            await asyncio.wait([following])
            await client.close()


async def create(cluster, name):
    await cluster.shell(f"kubectl create deployment {name} --image none --replicas 0")


@in_cluster
async def test_a_change_that_an_expired_watch_missed_is_found_with_no_problem_reported(cluster):
    statuses = []

    def expired(real):
        async def watch(*arguments, **options):
            await create(cluster, "missed")
            try:
                async for event in real(*arguments, **options | {"resource_version": "1"}):
                    yield event
            except Exception as error:
                statuses.append(error.status.code)
                raise

        return watch

    async with mirror_of_deployments(cluster, expired) as mirror:
        await until(lambda: "missed" in mirror.objects)
        assert (statuses, mirror.error) == ([410], "")


@in_cluster
async def test_an_error_that_is_not_about_http_does_not_end_the_watching(cluster):
    def broken(real):
        return mock.Mock(side_effect=AttributeError("The socket has gone."))

    async with mirror_of_deployments(cluster, broken) as mirror:
        await until(lambda: mirror.is_current)
        await create(cluster, "later")
        await until(lambda: "later" in mirror.objects)
