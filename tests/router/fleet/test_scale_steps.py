from collections import Counter

import msgspec

from crossdock_router.fleet.discovery.cluster import DRAINING, Workload
from crossdock_router.fleet.discovery.objects import Deployment, Pod
from crossdock_router.fleet.scale_steps import DELETION_COST, PoolWork, next_step, shortage_of

DRAINED = {DRAINING: "true"}
EMPTIED = DRAINED | {DELETION_COST: "-2147483647"}
NO_NODE = {"type": "PodScheduled", "status": "False", "message": "0/3 nodes have a GPU."}


def pod(name, annotations=None, ready=True, template="a", conditions=()):
    conditions = [*conditions, {"type": "Ready", "status": str(ready)}]
    metadata = {"name": name, "labels": {"pod-template-hash": template}}
    metadata["annotations"] = annotations or {}
    status = {"podIP": name, "conditions": conditions}
    return msgspec.convert({"metadata": metadata, "status": status}, Pod)


def workload(*pods, replicas=None, conditions=()):
    spec = {"replicas": replicas or len(pods), "selector": {}}
    fields = {"metadata": {}, "spec": spec, "status": {"conditions": conditions}}
    return Workload(msgspec.convert(fields, Deployment), list(pods), True)


def step(desired, *pods, in_service="", **running):
    found = next_step(workload(*pods), desired, PoolWork(Counter(running), set(in_service)))
    return {each.metadata.name: change for each, change in found.annotate}, found.replicas


def test_the_least_busy_pod_is_drained_then_marked_and_only_then_removed():
    assert step(1, pod("a"), pod("b"), in_service="ab", a=5, b=2) == ({"b": DRAINED}, 2)
    assert step(1, pod("a"), pod("b", DRAINED), in_service="a", b=2) == ({}, 2)
    assert step(1, pod("a"), pod("b", DRAINED), in_service="ab") == ({}, 2)
    assert step(1, pod("a"), pod("b", DRAINED), in_service="a") == ({"b": EMPTIED}, 2)
    assert step(1, pod("a"), pod("b", EMPTIED), in_service="a") == ({}, 1)


def test_a_busy_pod_does_not_keep_an_empty_one():
    assert step(0, pod("a", DRAINED), pod("b", EMPTIED), a=1) == ({}, 1)


def test_a_drain_is_undone_when_the_pod_is_needed_again():
    assert step(2, pod("a", EMPTIED)) == ({"a": {DRAINING: None, DELETION_COST: None}}, 2)


def test_nothing_is_removed_while_kubernetes_might_choose_a_pod_that_has_work():
    assert step(0, pod("a", DRAINED, ready=False), pod("b", EMPTIED), a=1) == ({}, 2)
    assert step(1, pod("a"), pod("b", template="new"), in_service="a", a=1) == ({}, 2)


def test_pods_that_cannot_be_scheduled_or_created_are_a_shortage():
    pending = workload(pod("a"), pod("b", ready=False, conditions=[NO_NODE]))
    assert shortage_of(pending) == (1, "1 of its pods cannot be scheduled: 0/3 nodes have a GPU")
    refusal = {"type": "ReplicaFailure", "status": "True", "message": "exceeded quota"}
    refused = workload(pod("a"), replicas=3, conditions=[refusal])
    assert shortage_of(refused) == (1, "its pods cannot be created: exceeded quota")
    assert next_step(refused, 1, PoolWork(Counter(), {"a"})) == ([], 1)
    assert shortage_of(workload(pod("a"))) is None
