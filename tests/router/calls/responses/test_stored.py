"""Where a stored response's text is, and is not, after deletes, outages and limits."""

import asyncio
import os

import openai
import pytest

from crossdock import CrossdockError
from crossdock_router.errors import StoreUnavailable
from crossdock_router.limits import MIB
from crossdock_router.store import keys
from support.engine import MODEL
from support.stack import collect, job_file, keyed, policy, pool
from support.waiting import until

TENANTS = {name: keyed(name) for name in "ab"}


@pytest.fixture
def rules(engine):
    return policy(pool(engine, features=["-responses"]))


@pytest.fixture
async def redis(stack):
    return await stack.redis("--rdbcompression", "no")


def create(client, text, previous=None, **fields):
    fields |= {"previous_response_id": previous.id} if previous else {}
    return client.responses.create(model=MODEL, input=text, **fields)


def unanswered(text):
    """Returns an input whose text the engine does not repeat."""
    return [{"role": "developer", "content": text}, {"role": "user", "content": "hi"}]


async def texts(client, response):
    items = await collect(client.responses.input_items.list(response.id, order="asc", limit=100))
    return [item.content[0].text for item in items]


async def is_gone(client, response):
    try:
        await client.responses.retrieve(response.id)
    except openai.NotFoundError:
        return True
    return False


def written(*fronts):
    return until(lambda: not any(front.router._backlog._tasks for front in fronts))


def blobs(stack, folder=""):
    return [path for path in (stack.blobs / folder).rglob("*") if path.is_file()]


async def everything(stack, front):
    """Returns all the bytes of both stores."""
    redis = front.router.redis
    dumps = await redis.commands([("DUMP", key) for key in await redis.command("KEYS", "*")])
    return b"".join([*filter(None, dumps), *(path.read_bytes() for path in blobs(stack))])


def block_writes(monkeypatch, front):
    """Returns the event that lets the replica write blobs again."""
    put, is_open = front.router.blobs.put, asyncio.Event()

    async def late_put(path, content):
        await is_open.wait()
        await put(path, content)

    monkeypatch.setattr(front.router.blobs, "put", late_put)
    return is_open


async def test_deleted_text_goes_once_no_stored_turn_needs_it(stack, rules, redis):
    front = await stack.router(rules, redis)
    client = front.openai
    tools = [{"type": "function", "name": "TOOL", "parameters": {}, "strict": False}]
    first = await create(client, "FIRST", instructions="RULES " * 500, tools=tools)
    second = await create(client, "SECOND", first, instructions="OTHER")
    branch = await create(client, "BRANCH " * 9000, first)
    later = await create(client, "LATER", second, background=True)
    await written(front)

    async def left():
        data = await everything(stack, front)
        words = ("FIRST", "RULES", "TOOL", "SECOND", "OTHER", "BRANCH", "LATER")
        return [word for word in words if word.encode() in data]

    async def has_ended():
        return (await client.responses.retrieve(later.id)).status == "completed"

    await until(has_ended)
    assert len(await left()) == 7
    for response in (first, branch, later):
        await client.responses.delete(response.id)
    assert await left() == ["FIRST", "SECOND", "OTHER"]
    assert await texts(client, second) == ["FIRST", "FIRST", "SECOND"]
    await client.responses.delete(second.id)
    assert await left() == []
    assert not list(stack.blobs.glob("conversations/*/*"))


async def test_expiry_removes_a_turn_and_the_deleted_turns_that_it_needed(stack, rules, redis):
    front = await stack.router(rules, redis)
    first = await create(front.openai, "FIRST")
    await front.apply(rules | {"responses": {"keep": "0.5s"}})
    await create(front.openai, "SECOND", first)
    await written(front)
    await front.openai.responses.delete(first.id)
    await until(lambda: not blobs(stack, "conversations") + blobs(stack, "responses"))

    async def is_clean():
        return b"FIRST" not in await everything(stack, front)

    await until(is_clean)


async def test_responses_outlive_redis_and_a_snapshot_undoes_no_delete(stack, rules, redis):
    front = await stack.router(rules, redis)
    client, last = front.openai, None
    for turn in range(20):
        last = await create(client, str(turn), last, instructions="rule " * 500)
    doomed, later = await create(client, "DOOMED"), await create(client, "hi", background=True)

    async def has_ended():
        return (await client.responses.retrieve(later.id)).status == "completed"

    await until(has_ended)
    await written(front)
    await front.router.redis.command("SAVE")
    for response in (doomed, later):
        await client.responses.delete(response.id)
    redis.kill()
    assert (await client.responses.retrieve(last.id)).instructions == last.instructions
    assert (await create(client, "not stored", last)).store is False
    await redis.start()
    assert await is_gone(client, doomed)
    with pytest.raises(openai.NotFoundError, match="no stored response"):
        await texts(client, later)
    assert b"DOOMED" not in await everything(stack, front)
    await front.stop()
    fresh = (await stack.router(rules, await stack.redis())).openai
    after = await create(fresh, "20", last)
    assert await texts(fresh, after) == [str(n // 2) for n in range(41)]


async def test_no_call_waits_for_the_blob_store_and_a_delete_overtakes_a_write(
    stack, rules, redis, monkeypatch
):
    one, two = [await stack.router(rules, redis) for _ in range(2)]
    is_open = block_writes(monkeypatch, one)
    first = await create(one.openai, "FIRST", instructions="RULES " * 500)
    second = await create(two.openai, "SECOND", first)
    await two.openai.responses.delete(first.id)
    is_open.set()
    await written(one, two)
    assert b"RULES" not in await everything(stack, one)
    await one.router.redis.command("FLUSHALL")
    assert await is_gone(one.openai, first)
    assert await texts(one.openai, second) == ["FIRST", "FIRST", "SECOND"]


async def test_the_backlog_is_bounded_for_each_tenant_and_written_at_shutdown(
    stack, rules, redis, monkeypatch
):
    stack.use_limits(unwritten_response_bytes=MIB)
    rules |= {"tenants": TENANTS}
    front = await stack.router(rules, redis)

    async def refuse(path, content):
        raise StoreUnavailable("The blob store failed.")

    with monkeypatch.context() as patch:
        patch.setattr(front.router.blobs, "put", refuse)
        made = [await create(front.openai_for(key), unanswered("x" * 100_000)) for key in "aaab"]
    assert [response.store for response in made] == [True, True, False, True]
    await front.stop()
    fresh = await stack.router(rules, await stack.redis())
    assert await texts(fresh.openai_for("a"), made[1]) == ["x" * 100_000, "hi"]


async def test_a_response_too_large_for_redis_is_awaited_on_another_replica(
    stack, rules, redis, monkeypatch
):
    stack.use_limits(response_cache_bytes=100_000)
    one, two = [await stack.router(rules, redis) for _ in range(2)]
    is_open = block_writes(monkeypatch, one)
    first = await create(one.openai, unanswered("x" * 100_000))
    asyncio.get_running_loop().call_later(0.2, is_open.set)
    assert await texts(two.openai, first) == ["x" * 100_000, "hi"]


async def test_one_tenant_fills_neither_redis_nor_another_tenants_part(stack, rules):
    redis = await stack.redis("--maxmemory", "8mb")
    front = await stack.router(rules | {"tenants": TENANTS}, redis)
    mine, theirs = front.openai_for("a"), front.openai_for("b")
    small = await create(theirs, "small")
    made = [await create(mine, unanswered(os.urandom(150_000).hex())) for _ in range(40)]
    assert all(response.store for response in made)
    assert len((await texts(mine, made[0]))[0]) == 300_000
    assert (await front.client_for("b").submit_job(job_file(["hi"]))).id
    await written(front)
    for path in blobs(stack, "responses"):  # Only the copy in Redis can answer now.
        path.unlink()
    assert await texts(theirs, small) == ["small"]


async def test_responses_count_as_stored_bytes_also_after_redis_is_lost(stack, rules, redis):
    stack.use_limits(tenant_stored_bytes=250_000)
    front = await stack.router(rules, redis)
    large = unanswered("x" * 100_000)
    made = [await create(front.openai, large) for _ in range(3)]
    assert [response.store for response in made] == [True, True, False]
    with pytest.raises(CrossdockError, match="A tenant may store"):
        await front.client.submit_job(job_file(["x" * 100_000]))
    await written(front)
    await front.router.redis.command("FLUSHALL")
    await until(lambda: front.router.redis.command("EXISTS", keys.RESPONSE_BYTES))
    assert (await create(front.openai, large)).store is False
    await front.openai.responses.delete(made[0].id)
    assert (await create(front.openai, large)).store is True


@pytest.mark.parametrize("chained", [True, False])
async def test_storage_grows_with_what_is_new(stack, rules, redis, chained):
    front = await stack.router(rules, redis)
    history, fields = [], {"instructions": "rule " * 4000, "max_output_tokens": 1}
    for turn in range(20):
        history = [] if chained else history
        history.append({"role": "user", "content": f"{turn} " + "word " * 2000})
        response = await create(front.openai, history, **fields)
        history += [item.to_dict() for item in response.output]
        fields |= {"previous": response} if chained else {}
    await written(front)
    stored = blobs(stack, "conversations") + blobs(stack, "responses")
    assert 220_000 < sum(path.stat().st_size for path in stored) < 270_000
    assert len(await texts(front.openai, response)) == 39
