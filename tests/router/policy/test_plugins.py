import shutil

import pytest
from structlog.testing import capture_logs

from crossdock import CrossdockError
from crossdock_router.errors import StartupError
from support.stack import chat, job_file, policy
from support.waiting import until

PLUGINS = [{"name": "shaky"}]


class Shaky:
    def __init__(self, options):
        pass

    def score(self, request, endpoint):
        raise KeyError("rack")


@pytest.fixture
def uninstall(tmp_path, monkeypatch):
    metadata = tmp_path / "site" / "shaky-1.dist-info"
    metadata.mkdir(parents=True)
    (metadata / "METADATA").write_text("Name: shaky\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(f"[crossdock.plugins]\nshaky = {__name__}:Shaky\n")
    monkeypatch.syspath_prepend(metadata.parent)
    return lambda: shutil.rmtree(metadata)


async def test_exceptions_are_logged_counted_and_shown(stack, engine, uninstall):
    front = await stack.router(policy(engine, plugins=PLUGINS), await stack.redis())
    with capture_logs() as logs:
        for _ in range(3):
            assert (await front.post(chat("hi"))).status == 200
            await front.router._operations.log_plugin_errors()
    causes = [entry["cause"] for entry in logs if entry["event"] == "plugin_failed"]
    assert causes == ["raised KeyError('rack')"]
    metrics = (await front.request("GET", "/metrics")).content_bytes
    assert b'crossdock_plugin_errors_total{plugin="shaky"} 3.0' in metrics
    assert "shaky raised KeyError('rack') (3 errors" in (await front.cli("pools")).err

    async def listed():
        return (await front.admin("ListProblems")).problems

    assert [(each.kind, each.subject) for each in await until(listed)] == [
        ("plugin_failing", "shaky")
    ]


async def test_a_new_file_replaces_a_version_whose_plug_in_is_gone(stack, engine, uninstall):
    redis = await stack.redis()
    await (await stack.router(policy(engine, plugins=PLUGINS), redis)).stop()
    uninstall()
    front = await stack.router(policy(engine), redis)
    assert (await front.post(chat("hi"))).status == 200
    with pytest.raises(CrossdockError, match="no plug-in named"):
        await front.admin("RollbackPolicy")
    with pytest.raises(StartupError, match="no plug-in named"):
        await stack.router(policy(engine, plugins=PLUGINS, aliases={"a": "b"}), redis)


@pytest.mark.parametrize("source", ["file", "apply"])
async def test_a_live_version_without_its_plug_in_runs_nothing_until_it_is_replaced(
    stack, engine, uninstall, source
):
    redis, plugged = await stack.redis(), policy(engine, plugins=PLUGINS)
    front = await stack.router(plugged if source == "file" else policy(engine), redis)
    if source == "apply":
        await front.apply(plugged)
    await front.stop()
    uninstall()
    front = await stack.router(front.policy_file, redis)
    refused = await front.post(chat("hi"))
    assert refused.status == 503 and b"shaky cannot be loaded" in refused.content_bytes
    job = await front.client.submit_job(job_file(["a"]))
    await front.job_reaches(job.id, lambda job: "shaky cannot be loaded" in job.waiting)
    with pytest.raises(CrossdockError, match="no plug-in named"):
        await front.apply(plugged)
    if source == "file":
        assert "no plug-in named 'shaky'" in (await front.cli("pools")).err
        assert "shaky cannot be loaded" in (await front.cli("policy", "explain")).out
        diff = await front.cli("policy", "diff", stack.write_policy(policy(engine)))
        assert diff.code == 0 and "plugins" in diff.out
        await front.apply(policy(engine))
    else:
        await front.admin("RollbackPolicy")
    assert (await front.client.wait_for_job(job.id, timeout=30)).completed == 1
