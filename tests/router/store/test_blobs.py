import asyncio
import os
import shutil
import subprocess
import time
from pathlib import Path

import pytest

from crossdock import CrossdockError
from crossdock_router.errors import StartupError
from crossdock_router.store.blobs import Blobs
from crossdock_router.timings import Timings
from support.buckets import BUCKET, MockBucket, gcs_environment, s3_environment, seaweedfs
from support.stack import chat, collect, job_file, keyed, policy, text_of
from support.waiting import until

S3 = f"s3://{BUCKET}/some/prefix"


@pytest.fixture
def use(monkeypatch):
    for name in [name for name in os.environ if name.startswith(("AWS_", "GOOGLE_"))]:
        if name != "AWS_EC2_METADATA_DISABLED":
            monkeypatch.delenv(name)
    return lambda environment: [monkeypatch.setenv(*pair) for pair in environment.items()]


async def a_jobs_whole_life(stack, engine, location, prompts):
    """Runs at one replica, is rebuilt by another without Redis's data, and is removed."""
    redis = await stack.redis()
    first, second = [await stack.router(policy(engine), redis, blobs=location) for _ in range(2)]
    data = job_file(prompts)
    job, results = await first.run_job(data, idempotency_key="k")
    assert [text_of(result) for result in results] == prompts
    await second.router.redis.command("FLUSHALL")
    assert await collect(second.client.results(job.id)) == results
    assert (await second.client.submit_job(data, idempotency_key="k")).id == job.id
    assert (await second.openai.files.content(f"file-{job.id[6:]}")).content == data

    async def only_the_policy_is_left():
        await second.router.retention.sweep(time.time() + 40 * 86400)
        folders = ("jobs", "files", "manifests", "idempotency")
        return not any([await second.router.blobs.names(folder) for folder in folders])

    await until(only_the_policy_is_left)


async def one_writer_wins(blobs, writers):
    for number in range(10):
        contents = [b"writer %d" % writer for writer in range(writers)]
        earlier = await asyncio.gather(*(blobs.create(f"race/{number}", c) for c in contents))
        assert earlier.count(None) == 1
        winner = contents[earlier.index(None)]
        assert {*earlier, await blobs.get(f"race/{number}")} == {None, winner}


async def test_one_of_many_writers_wins_in_a_folder(tmp_path):
    await one_writer_wins(Blobs(str(tmp_path)), 16)


@pytest.mark.full
async def test_a_real_s3_server_carries_jobs_and_lets_one_writer_win(stack, engine, use):
    use(s3_environment((await seaweedfs(stack)).url))
    # Large enough for an upload in several parts.
    await a_jobs_whole_life(stack, engine, S3, [f"{n} " + "x" * 40_000 for n in range(300)])
    await one_writer_wins(Blobs(S3), 3)  # SeaweedFS makes each rival wait seconds


@pytest.mark.full
async def test_a_job_waits_out_the_loss_of_its_s3_server(stack, engine, use):
    server = await seaweedfs(stack)
    use(s3_environment(server.url))
    front = await stack.router(policy(engine), await stack.redis(), blobs=S3)
    job = await front.client.submit_job(job_file(["hold"] * 100))
    await until(lambda: engine.running)
    server.kill()
    engine.release.set()
    assert (await front.client.generate("still here")).text == "still here"
    with pytest.raises(CrossdockError, match="The blob store failed"):
        await front.client.submit_job(job_file(["hi"]))
    await server.start()
    assert (await front.client.wait_for_job(job.id)).completed == 100


@pytest.mark.full
async def test_a_wrong_s3_secret_is_named_but_not_shown(stack, engine, use):
    use(s3_environment((await seaweedfs(stack)).url) | {"AWS_SECRET_ACCESS_KEY": "hunter2"})
    front = await stack.router(policy(engine), await stack.redis(), blobs=S3)
    with pytest.raises(CrossdockError, match="403 Forbidden") as error:
        await front.client.submit_job(job_file(["hi"]))
    assert "hunter2" not in str(error.value)


async def test_gcs_is_asked_to_create_only_if_absent(stack, engine, use):
    bucket = await MockBucket().start(stack)
    use(gcs_environment(bucket.url))
    await a_jobs_whole_life(stack, engine, f"gs://{BUCKET}/prefix", ["a b", "c"])
    assert bucket.conditions == {"x-goog-if-generation-match"}


async def test_a_server_that_ignores_the_condition_is_refused(stack, engine, use):
    use(s3_environment((await MockBucket(conditional=False).start(stack)).url))
    with pytest.raises(StartupError, match="conditional writes"):
        await stack.router(policy(engine), await stack.redis(), blobs=S3)


async def test_a_router_starts_and_serves_chat_while_its_blob_store_hangs(stack, engine, use):
    bucket = await MockBucket().start(stack)
    use(s3_environment(bucket.url))
    bucket.awake.clear()
    async with asyncio.timeout(20):  # obstore alone would wait 30 s for each call
        front = await stack.router(
            policy(engine), await stack.redis(), blobs=S3, timings=Timings(blob_first_byte=0.5)
        )
    assert (await front.client.generate("still here")).text == "still here"
    with pytest.raises(CrossdockError, match="The blob store failed: no answer"):
        await front.client.submit_job(job_file(["hi"]))
    bucket.awake.set()
    front.router.blobs.first_byte_timeout = 4
    assert (await front.run_job(job_file(["back"])))[0].completed == 1


async def on_a_small_disk(stack, rules):
    """Returns a router whose Redis, blobs and uploads share a 4 MiB disk, and a file on it."""
    private = ("unshare", "--map-root-user", "--mount")
    if not shutil.which("unshare") or subprocess.run([*private, "true"]).returncode:
        pytest.skip("mounting a small disk needs user namespaces")
    disk = stack.path("disk")
    disk.mkdir()
    mount = (*private, "sh", "-c", 'mount -t tmpfs -o size=4m none "$0" && exec "$@"', disk)
    front = await stack.router_process(rules, "--state-dir", disk, through=mount)
    return front, Path(f"/proc/{front.process.process.pid}/root{disk}/ballast")


def fill(ballast):
    with pytest.raises(OSError, match="No space left"), ballast.open("ab") as file:
        file.write(bytes(5 * 2**20))


async def test_keys_can_be_revoked_on_a_full_disk(stack, engine):
    tenants = {name: keyed(name) for name in "abc"}
    tenants["c"]["admin"] = True
    front, ballast = await on_a_small_disk(stack, policy(engine, tenants=tenants))
    fill(ballast)
    await until(lambda: "redis_unavailable" in front.process.log.read_text())
    for name in "ab":
        assert (await front.post(chat("hi"), authorization=f"Bearer {name}")).status == 200
        del tenants[name]
        fill(ballast)
        await front.apply(policy(engine, tenants=tenants), key="c")
        assert (await front.post(chat("hi"), authorization=f"Bearer {name}")).status == 401
    assert len(list(ballast.with_name("blobs").glob("policy/*"))) == 3


async def test_a_job_waits_out_a_disk_that_is_really_full(stack, engine):
    front, ballast = await on_a_small_disk(stack, policy(engine))
    job = await front.client.submit_job(job_file(["hold"] * 100))
    await until(lambda: engine.running)
    fill(ballast)
    engine.release.set()
    await until(lambda: "No space left on device" in front.process.log.read_text())
    with pytest.raises(CrossdockError, match="No space left on device"):
        await front.client.submit_job(job_file(["hi"]))
    assert (await front.client.generate("still here")).text == "still here"
    ballast.unlink()
    assert (await front.wait_through_outages(job.id)).completed == 100
