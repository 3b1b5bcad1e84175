"""`helm upgrade` from the last release, whose chart needed KEDA and found engines through DNS."""

import json
import subprocess

import pytest

from support.images import ROOT
from support.kubernetes.cluster import CHART
from support.kubernetes.sandbox import in_cluster
from support.kubernetes.scenarios import MODEL
from support.kubernetes.traffic import Job, ask_over_http
from support.waiting import until

RELEASED = "f84814f"
_FOUND = subprocess.run(["git", "cat-file", "-e", RELEASED], cwd=ROOT, capture_output=True)
pytestmark = [
    pytest.mark.full,
    pytest.mark.skipif(_FOUND.returncode != 0, reason="the clone lacks the last release's commit"),
]

VALUES = {
    "model": MODEL,
    "router": {"replicas": 1, "drainDelaySeconds": 1},
    "pools": {"gpu": {"replicas": 1}, "tpu": {"maxConcurrency": 2, "autoscale": {"max": 3}}},
}
_ANY_FIELDS = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
SCALED_OBJECTS = {
    "apiVersion": "apiextensions.k8s.io/v1",
    "kind": "CustomResourceDefinition",
    "metadata": {"name": "scaledobjects.keda.sh"},
    "spec": {
        "group": "keda.sh",
        "scope": "Namespaced",
        "names": {"kind": "ScaledObject", "plural": "scaledobjects"},
        "versions": [{"name": "v1alpha1", "served": True, "storage": True, "schema": _ANY_FIELDS}],
    },
}


async def install(cluster):
    """Installs the old chart. Its routers are today's, since only the chart is under test."""
    await cluster.shell("kubectl create --filename -", json.dumps(SCALED_OBJECTS))
    await cluster.shell("kubectl wait --for condition=established crd/scaledobjects.keda.sh")
    (folder := cluster.stack.path("released")).mkdir()
    await cluster.shell(f"git archive {RELEASED} {CHART} | tar --extract --directory {folder}")
    await cluster.helm("install", VALUES, chart=folder / CHART)
    await cluster.rolled_out()


@in_cluster
async def test_an_upgrade_hands_scaling_to_the_router_and_resets_no_replicas(cluster):
    node = cluster.node
    # KEDA would have done this. The old router stays, so that only Helm could undo it.
    await cluster.shell("kubectl scale deployment crossdock-pool-tpu --replicas 2")
    node.limit_pods("router", 1)
    await cluster.helm("upgrade", {}, "--reuse-values")
    assert await cluster.replicas("tpu") == 2
    assert "crossdock" not in await cluster.shell("kubectl get scaledobjects")
    node.limit_pods("router", 2)
    await cluster.rolled_out()
    await cluster.routers_use("gpu", 1)
    assert await ask_over_http(cluster.front, MODEL, "hello there") == "hello there"

    await until(lambda: not node.present("tpu"), 60)
    job = await Job(cluster, MODEL, [100] * 3000).submit(deadline=600, pool="tpu")
    await cluster.routers_use("tpu", 3)
    await cluster.helm("upgrade", {}, "--reuse-values")
    assert [pod.is_terminating for pod in node.present("tpu")] == [False] * 3
    await cluster.helm("upgrade", VALUES)
    assert await cluster.replicas("tpu") == 3
    await cluster.front.client.cancel_job(job.id)
