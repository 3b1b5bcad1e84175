"""Decides the next step that takes a Deployment toward its desired replicas. It does no I/O.

Kubernetes removes pods that are not ready first, and then those with the lowest deletion cost. So
a pod is first drained, and gets the lowest cost once it is empty. Only then do the replicas fall.
"""

from collections import Counter
from typing import NamedTuple

from crossdock_policies.deadlines.scaling import Shortage
from crossdock_router.fleet.discovery.cluster import DRAINING, Workload
from crossdock_router.fleet.discovery.objects import Pod

DELETION_COST = "controller.kubernetes.io/pod-deletion-cost"
_LOWEST_COST = str(-(2**31) + 1)

Annotations = dict[str, str | None]


class PoolWork(NamedTuple):
    """What all replicas of the router do with a pool's pods, by IP address."""

    running: Counter[str]
    in_service: set[str]
    """The pods to which some replica may still give work."""

    def is_empty(self, pod: Pod) -> bool:
        return not self.running[pod.status.pod_ip] and pod.status.pod_ip not in self.in_service


class Step(NamedTuple):
    """The annotations to change, and the replicas to set."""

    annotate: list[tuple[Pod, Annotations]]
    replicas: int


def next_step(workload: Workload, desired: int, work: PoolWork) -> Step:
    replicas, pods = workload.deployment.spec.replicas, live_pods(workload)
    # During a rollout Kubernetes divides a fall among the ReplicaSets, whatever the costs.
    is_rolling = len({pod.metadata.labels.get("pod-template-hash") for pod in pods}) > 1
    if len(pods) > replicas and not is_rolling:
        return Step([], replicas)  # The last fall has yet to take effect.
    count = 0 if desired >= replicas or (is_rolling and desired) else max(0, len(pods) - desired)

    def reluctance(pod: Pod) -> tuple[bool, bool, bool, int]:
        is_new = DRAINING not in pod.metadata.annotations
        return _is_ready(pod), is_scheduled(pod), is_new, work.running[pod.status.pod_ip]

    pods.sort(key=reluctance)
    annotate, gone, is_blocked = [], 0, False
    for number, pod in enumerate(pods):
        is_empty = work.is_empty(pod)
        wanted = _annotations(pod, number < count, is_empty)
        if any(pod.metadata.annotations.get(name) != value for name, value in wanted.items()):
            annotate.append((pod, wanted))
        # Kubernetes would take a pod that is not ready first, even if it still has work.
        is_blocked |= not (_is_ready(pod) or is_empty)
        gone += number < count and is_empty
    if desired >= replicas:
        return Step(annotate, desired)
    if annotate or is_blocked or (is_rolling and gone < len(pods)):
        return Step(annotate, replicas)
    return Step([], max(desired, min(replicas, len(pods) - gone)))


def shortage_of(workload: Workload) -> Shortage | None:
    pods = live_pods(workload)
    stuck = [c for pod in pods if (c := pod.status.condition("PodScheduled", "False"))]
    if stuck:
        cause = (
            f"{len(stuck)} of its pods cannot be scheduled: {stuck[0].message or stuck[0].reason}"
        )
        return Shortage(len(pods) - len(stuck), cause[:500].rstrip("."))
    refused = workload.deployment.status.condition("ReplicaFailure", "True")
    if refused and len(pods) < workload.deployment.spec.replicas:
        return Shortage(len(pods), f"its pods cannot be created: {refused.message}"[:500])
    return None


def live_pods(workload: Workload) -> list[Pod]:
    return [pod for pod in unfinished_pods(workload) if pod.metadata.deletion_timestamp is None]


def unfinished_pods(workload: Workload) -> list[Pod]:
    """A pod that was evicted stays in the list, but holds no chips."""
    return [pod for pod in workload.pods if pod.status.phase not in ("Failed", "Succeeded")]


def _annotations(pod: Pod, is_chosen: bool, is_empty: bool) -> Annotations:
    if is_chosen:
        return {DRAINING: "true", DELETION_COST: _LOWEST_COST} if is_empty else {DRAINING: "true"}
    return {DRAINING: None, DELETION_COST: None} if DRAINING in pod.metadata.annotations else {}


def _is_ready(pod: Pod) -> bool:
    return pod.status.condition("Ready", "True") is not None


def is_scheduled(pod: Pod) -> bool:
    return pod.status.condition("PodScheduled", "True") is not None
