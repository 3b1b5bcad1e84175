import asyncio
import os
import time

import pytest
import yaml
from structlog.testing import capture_logs

from support.stack import chat, keyed, policy
from support.waiting import until


def text(engine, tpu, pool="gpu"):
    return yaml.safe_dump(policy(engine, tpu, interactive={"pools": [pool]}))


async def pool_used(front):
    return (await front.post(chat("hi"))).headers["x-crossdock-pool"]


async def routes_to(front, pool):
    async def routed():
        return await pool_used(front) == pool

    await until(routed)


async def test_the_file_reloads_after_an_edit_a_rename_and_a_symlink_swap(
    stack, engine, tpu, tmp_path
):
    for name in ("a", "b"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "policy.yaml").write_text(text(engine, tpu))
    (tmp_path / "..data").symlink_to("a")
    (tmp_path / "policy.yaml").symlink_to("..data/policy.yaml")
    front = await stack.router(tmp_path / "policy.yaml")

    (tmp_path / "a" / "policy.yaml").write_text(text(engine, tpu, "tpu"))
    await routes_to(front, "tpu")
    (tmp_path / "..new").symlink_to("b")
    (tmp_path / "..new").replace(tmp_path / "..data")
    await routes_to(front, "gpu")
    (tmp_path / "saved.tmp").write_text(text(engine, tpu, "tpu"), encoding="utf-16")
    (tmp_path / "saved.tmp").replace(tmp_path / "policy.yaml")
    await routes_to(front, "tpu")


async def test_a_bad_edit_is_logged_with_its_line_and_never_takes_effect(front, engine, tpu):
    good = text(engine, tpu)
    with capture_logs() as logs:
        front.policy_file.write_text(good + "lanse: 1\n")
        (entry,) = await until(lambda: [e for e in logs if e["event"] == "policy_edit_rejected"])
    line = good.count("\n") + 1
    assert entry["problems"][0].startswith(f"{front.policy_file}:{line}:1: ")
    assert await pool_used(front) == "gpu"
    front.policy_file.write_text(text(engine, tpu, "tpu"))
    await routes_to(front, "tpu")


async def test_a_valid_half_of_a_file_that_is_still_being_written_is_not_loaded(front, engine, tpu):
    with front.policy_file.open("w") as file:
        file.write(text(engine, tpu, "tpu"))
        for number in range(15):
            file.write(f"# line {number}\n")
            file.flush()
            await asyncio.sleep(0.1)  # the slow writer
        file.write("aliases: {whole: parrot}\n")
    await routes_to(front, "tpu")
    versions = (await front.admin("ListPolicyVersions")).versions
    assert len(versions) == 2 and "whole" in " ".join(versions[0].changes)


async def test_a_file_that_lost_its_tenants_does_not_open_the_router(stack, engine):
    tenants = {"infra": keyed("k", admin=True)}
    front = await stack.router(policy(engine, tenants=tenants))
    with capture_logs() as logs:
        front.policy_file.write_text(yaml.safe_dump(policy(engine)))
        await until(lambda: "--force" in str(logs))
    assert (await front.post(chat("hi"))).status == 401


@pytest.mark.parametrize("file", ["unchanged", "an older version", "an unknown old copy"])
async def test_a_replica_that_starts_with_an_old_file_does_not_undo_an_apply(
    stack, engine, tpu, tmp_path, file
):
    redis, path = await stack.redis(), tmp_path / "policy.yaml"
    path.write_text(text(engine, tpu))
    first = await stack.router(path, redis)
    if file == "an older version":
        path.write_text(text(engine, tpu) + "# edited\n")
        await until(lambda: first.router.live.current.version == 2)
    await first.admin("ApplyPolicy", text=text(engine, tpu, "tpu"))
    await first.stop()
    path.write_text(text(engine, tpu) + ("# a copy\n" if file == "an unknown old copy" else ""))
    if file == "an unknown old copy":
        os.utime(path, (time.time() - 3600,) * 2)
    assert await pool_used(await stack.router(path, redis)) == "tpu"
    redis.kill()
    assert await pool_used(await stack.router(path, redis)) == "tpu", "also without Redis"


async def test_a_file_edited_while_the_router_was_stopped_takes_effect(
    stack, engine, tpu, tmp_path
):
    path = tmp_path / "policy.yaml"
    for pool in ("gpu", "tpu", "gpu"):
        path.write_text(text(engine, tpu, pool))
        front = await stack.router(path, state_dir=tmp_path / "state")
        assert await pool_used(front) == pool
        await front.stop()
