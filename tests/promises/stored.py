"""Everything that a release keeps in Redis and the blob store, as one file, with how it reads.

Each release adds its file, and older files never change. In a checkout of the release, run:

    PYTHONPATH=tests python -m promises.stored NAME
"""

import contextlib
import json
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import uvloop
import yaml
from google.protobuf.json_format import MessageToDict

from crossdock.v1 import admin_pb2
from crossdock_router.store import keys
from support.engine import MODEL
from support.stack import Stack, chat, collect, job_file, policy, pool
from support.waiting import until
from support.writer import Writer

RELEASED = Path(__file__).parent / "released"
KEYS = {"INFRA_KEY": "infra-key", "WEB_KEY": "web-key"}
# So that neither a deadline nor retention removes anything, however late the file is opened.
CENTURY = 100 * 365 * 86400
_TENANTS = {
    "infra": {"key_env": "INFRA_KEY", "admin": True},
    "web": {"key_env": "WEB_KEY", "usd_per_month": 10},
}
# For each kind of key, the command that reads it and the one that writes it back.
_KINDS = {
    b"string": (("GET",), "SET"),
    b"hash": (("HGETALL",), "HSET"),
    b"set": (("SMEMBERS",), "SADD"),
    b"list": (("LRANGE", 0, -1), "RPUSH"),
    b"zset": (("ZRANGE", 0, -1, "WITHSCORES"), "ZADD"),
}


SEPARATORS = "a\u0085b\u2028c"
LONG_PROMPT = "write 900 a"


def rules(*engines, writers=()):
    price = {"models": [MODEL], "usd_per_million_tokens": {"input": 1, "output": 2}}
    written = policy(pool(*engines, **price), tenants=_TENANTS, batch={"backfill": ["writer"]})
    written["pools"]["writer"] = pool(*writers, **price | {"models": ["writer"]})
    return written | {"responses": {"keep": "3650d"}}  # The longest that a policy allows.


async def in_blobs(front):
    """What callers see of the data that must outlive Redis."""
    web, sdk = front.client_for("web-key"), front.openai_for("web-key")
    jobs = {}
    async for batch in sdk.batches.list():
        job = batch.to_dict()
        del job["crossdock"]["waiting"], job["crossdock"]["estimated_finish_at"]  # not stored
        jobs[batch.id] = {"job": job, "results": await collect(web.results(batch.id))}
    files = {
        file.id: [file.to_dict(), (await sdk.files.content(file.id)).text]
        async for file in sdk.files.list()
    }
    history = await front.admin("ListPolicyVersions", key="infra-key")
    versions = {
        str(number): MessageToDict(await front.admin("GetPolicy", key="infra-key", version=number))
        for number in (version.version for version in history.versions)
    }
    return {"jobs": jobs, "files": files, "policy": versions}


async def in_redis(front, at):
    """The same for the data that the first releases had only in Redis."""
    infra = front.client_for("infra-key")
    pages = infra.call_stream(infra.admin.ListCalls, admin_pb2.ListCallsRequest(), None)
    # A report covers a bounded past, so the ledger is read as on the day that it was written.
    _, entries = await front.router._ledger.read(30 * 86400, at)
    return {
        "calls": [MessageToDict(call) async for page in pages for call in page.calls],
        "drained": [found.name for found in await infra.list_pools() if found.draining],
        "ledger": {
            f"{a.kind} {a.tenant} {a.job} {a.labels}": [
                sums.requests,
                sums.tokens,
                round(sums.usd, 9),
            ]
            for a, sums in entries.items()
            if sums.requests
        },
    }


async def restore(stored, blobs, redis=None):
    for name, text in stored["blobs"].items():
        (blobs / name).parent.mkdir(parents=True, exist_ok=True)
        (blobs / name).write_bytes(text.encode("latin-1"))
    if redis:
        for command in stored["redis"]:
            await redis.command(*(word.encode("latin-1") for word in command))


async def _dump(redis):
    commands = []
    for key in sorted(await redis.command("KEYS", "*")):
        (read, *options), write = _KINDS[await redis.command("TYPE", key)]
        found = await redis.command(read, key, *options)
        words = [found] if write == "SET" else found[::-1] if write == "ZADD" else found
        commands.append([write, *(word.decode("latin-1") for word in (key, *words))])
    return commands


async def _use_every_feature(front, writer):
    web, sdk = front.client_for("web-key"), front.openai_for("web-key")
    await sdk.chat.completions.create(**chat("a call", metadata={"team": "søk"}))
    done = await web.submit_job(job_file(["één", "reject"]), idempotency_key="once", eval=True)
    await web.wait_for_job(done.id)
    await web.wait_for_job((await web.retry_job(done.id)).id)
    for name, content in [("good.jsonl", job_file(["uploaded"])), ("bad.jsonl", b"{\n")]:
        file = await sdk.files.create(file=(name, content), purpose="batch")
        batch = await sdk.batches.create(
            input_file_id=file.id, endpoint="/v1/chat/completions", completion_window="24h"
        )
        await web.wait_for_job(batch.id)
    await sdk.files.delete(file.id)
    response = await sdk.responses.create(model=MODEL, input="later", background=True)

    async def started(data, **options):
        job = await web.submit_job(data, **options)

        async def one_line_done():
            return (await web.get_job(job.id)).completed == 1

        await until(one_line_done)
        return job.id

    kept = await sdk.responses.create(model=MODEL, input="kept")
    odd = [{"custom_id": SEPARATORS + word, "body": chat(word)} for word in ("kept", "hold")]
    odd_file = "\n".join(map(json.dumps, odd)).encode()
    cancelled, odd_and_paused = await started(odd_file), await started(odd_file)
    await web.update_job(odd_and_paused, deadline=CENTURY)
    await web.pause_job(odd_and_paused)
    cut = await web.submit_job(job_file([LONG_PROMPT], model="writer"), deadline=CENTURY)
    await until(lambda: writer.tokens_written > 30)
    await web.pause_job(cut.id)
    await web.cancel_job(cancelled)
    await web.wait_for_job(cancelled)
    rows = b"text\nfirst\nhold on\nhold fast\n"
    paused = await started(rows, model=MODEL, prompt_field="text", labels={"team": "evals"})
    await web.update_job(paused, deadline=CENTURY)
    await web.pause_job(paused)
    await front.admin("DrainPool", key="infra-key", pool="gpu", drain=True)
    # With no endpoint in the live policy, opening the data calls no port of the past.
    await front.apply(rules(), key="infra-key", author="infra", note="No endpoints")
    return {
        "once": done.id,
        "paused": paused,
        "response": response.id,
        "kept": kept.id,
        "odd": odd_and_paused,
        "cut": cut.id,
    }


async def _write():
    async with Stack(Path()) as stack:
        engine, redis = await stack.engine(), await stack.redis()
        writer = await stack.engine(Writer, token=0.05, models=["writer"])
        Path("policy.yaml").write_text(yaml.safe_dump(rules(engine, writers=[writer])))
        front = await stack.router(Path("policy.yaml"), redis)
        ids = await _use_every_feature(front, writer)
        await front.stop()
        front, at = await stack.router(Path("policy.yaml"), redis), time.time()
        seen = {"in_blobs": await in_blobs(front), "in_redis": await in_redis(front, at)}
        await front.stop()
        blobs = {
            str(path.relative_to(stack.blobs)): path.read_bytes().decode("latin-1")
            for path in sorted(stack.blobs.rglob("*"))
            if path.is_file() and path.name != keys.RESERVE_BLOB  # It holds only random bytes.
        }
        commands = await _dump(front.router.redis)
        await front.router.redis.close()
        return {"at": at, "ids": ids, **seen, "blobs": blobs, "redis": commands}


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.chdir(folder),
        mock.patch.dict("os.environ", KEYS),
        mock.patch("socket.gethostname", return_value="router-0"),
        mock.patch("crossdock_router.limits.DEADLINE_SECONDS", CENTURY),
    ):
        text = json.dumps(uvloop.run(_write()), indent=1, sort_keys=True)
    with (RELEASED / f"stored-{sys.argv[1]}.json").open("x") as file:
        file.write(text + "\n")
