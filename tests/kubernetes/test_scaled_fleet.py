"""Pools that the routers scale from zero, with the chart's Role and no add-on."""

import contextlib
import json
import math

import pytest

from support.kubernetes import scenarios
from support.kubernetes.node import TPU
from support.kubernetes.sandbox import in_cluster
from support.kubernetes.scenarios import MODEL
from support.kubernetes.traffic import Job, ask_over_http
from support.waiting import until

pytestmark = pytest.mark.full
install = scenarios.install_for_scaling


def test_a_pool_grows_from_zero_for_a_deadline_and_only_empty_pods_are_removed(sandbox):
    found = sandbox.run(scenarios.scale_from_zero_and_back)
    assert found["failures"] == [] and found["spare_seconds"] > 0
    assert len(found["work_at_removal"]) > 1 and set(found["work_at_removal"]) == {0}
    assert found["replicas"] == 0


def test_six_evals_on_a_quota_of_two_are_on_time_with_six_model_loads(sandbox):
    found = sandbox.run(scenarios.run_six_evals)
    assert found["failures"] == [] and found["spare_seconds"] > 0
    assert sorted(found["loads"]) == scenarios.EVAL_MODELS
    assert found["peak_pods"] == scenarios.QUOTA


@in_cluster
async def test_a_pod_that_cannot_be_scheduled_is_a_problem_until_it_has_chips(cluster):
    cluster.node.set_chips(TPU, 0)
    try:
        job = await Job(cluster, MODEL, [20] * 4).submit(deadline=60)
        problem = await cluster.problem("endpoints_unavailable")
        assert problem.subject == "tpu" and f"Insufficient {TPU}" in problem.cause
    finally:
        cluster.node.set_chips(TPU, math.inf)
    lines, _ = await job.finish()
    assert lines.failures == []
    await cluster.problem_ends("endpoints_unavailable")
    await until(lambda: not cluster.node.present("tpu"), 60)


@contextlib.asynccontextmanager
async def role_without(cluster, resource, verb):
    role = json.loads(await cluster.shell("kubectl get role crossdock-router --output json"))

    async def set_rules(rules):
        change = json.dumps({"rules": rules})
        await cluster.shell(f"kubectl patch role crossdock-router --patch '{change}'")

    def narrowed(rule):
        verbs = [
            each for each in rule["verbs"] if each != verb or resource not in rule["resources"]
        ]
        return verbs and rule | {"verbs": verbs}

    await set_rules(list(filter(None, map(narrowed, role["rules"]))))
    try:
        yield
    finally:
        await set_rules(role["rules"])
    await cluster.problem_ends("kubernetes_failing")


@in_cluster
async def test_a_role_that_may_not_scale_is_a_problem_that_names_the_permission(cluster):
    async with role_without(cluster, "deployments/scale", "patch"):
        job = await Job(cluster, MODEL, [20] * 4).submit(deadline=60)
        problem = await cluster.problem("kubernetes_failing")
        assert problem.subject == "tpu"
        assert 'cannot patch resource "deployments/scale"' in problem.cause
    lines, _ = await job.finish()
    assert lines.failures == []
    await until(lambda: not cluster.node.present("tpu"), 60)


@in_cluster
async def test_a_role_that_may_not_watch_is_a_problem_and_chat_goes_on(cluster):
    async with role_without(cluster, "endpointslices", "watch"):
        problem = await cluster.problem("kubernetes_failing")
        assert 'cannot watch resource "endpointslices"' in problem.cause
        assert await ask_over_http(cluster.front, MODEL, "still here") == "still here"
