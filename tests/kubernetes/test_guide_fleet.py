"""The fleet that the guide's commands install: three routers, and vLLM on two pools."""

import pytest

from support.kubernetes import scenarios
from support.kubernetes.sandbox import in_cluster
from support.kubernetes.scenarios import MODEL
from support.kubernetes.traffic import Job, ask_over_http, chatting
from support.waiting import until

pytestmark = pytest.mark.full
install = scenarios.install_by_the_guide


@in_cluster
async def test_the_guide_gives_a_fleet_that_serves_chat_and_a_job(cluster):
    answers = [await ask_over_http(front, MODEL, "hello there") for front in cluster.fronts()]
    assert answers == ["hello there"] * 3
    lines, _ = await (await Job(cluster, MODEL, [20] * 10).submit()).finish()
    assert (lines.right, lines.failures) == (10, [])
    await cluster.routers_use("tpu", 0)
    assert (problems := await cluster.problems()) == {}, problems


def test_streams_and_lines_leave_a_terminating_pod_and_resume_with_the_right_text(sandbox):
    found = sandbox.run(scenarios.replace_a_busy_pod)
    assert scenarios.kinds_of(found["cut"]) == {"stream", "line"}
    assert found["moved_before_sigterm"] and found["resumed"] == found["cut"]
    assert found["failures"] == []


@in_cluster
async def test_a_reclaimed_machine_fails_no_call_with_notice_or_without(cluster):
    node = cluster.node
    async with chatting(cluster, MODEL) as chat:
        for notice_seconds in (15, 0):
            await cluster.routers_use("gpu", 2)
            pod = await until(lambda: next((p for p in node.ready("gpu") if p.engine.work), None))
            await node.reclaim(pod, notice_seconds)
            await until(lambda pod=pod: pod.is_gone)
            await cluster.routers_use("gpu", 2 if notice_seconds else 1)
        await node.forget(pod)
        await cluster.routers_use("gpu", 2)
    assert chat.failures == []


def test_no_call_or_line_fails_while_the_api_server_is_down(sandbox):
    found = sandbox.run(scenarios.lose_the_api_server, 0)
    assert found["calls"] and found["failures"] == []
    assert "does not answer" in found["cause"]


@in_cluster
async def test_routers_take_up_new_tokens_and_learn_what_changed_while_they_had_no_watch(cluster):
    node, control_plane = cluster.node, cluster.control_plane
    async with chatting(cluster, MODEL) as chat:
        control_plane.stop()
        control_plane.revoke_tokens()
        await control_plane.start()

        async def is_refused():
            problem = (await cluster.problems()).get("kubernetes_failing")
            return problem and "refuses the router's token" in problem.cause

        await until(is_refused)
        await node.delete(old := node.ready("gpu")[0])
        await until(lambda: old.is_gone and len(node.ready("gpu")) == 2, 60)
        await node.sync_volumes()
        await cluster.routers_use("gpu", 2)
        await cluster.problem_ends("kubernetes_failing")
    assert chat.failures == []
    assert {pod.starts for pod in node.history("router")} == {1}


def test_no_call_or_line_fails_in_a_rolling_update_of_engines_and_routers(sandbox):
    found = sandbox.run(scenarios.roll_everything)
    assert found["replaced"] == 5 and found["calls"] and found["lines"]
    assert found["failures"] == []
