import asyncio

from crossdock_router.store.batcher import Batcher


async def test_concurrent_calls_share_a_batch_and_a_cancelled_one_disturbs_no_other():
    batches = []

    async def double(items):
        batches.append(items)
        calls[0].cancel()
        return [2 * item for item in items]

    batcher = Batcher(double)
    calls = [asyncio.create_task(batcher.call(n)) for n in range(200)]
    assert await asyncio.gather(*calls[1:]) == list(range(2, 400, 2))
    assert list(map(len, batches)) == [128, 72]


async def test_a_failure_reaches_every_waiting_call_and_no_later_one():
    errors = [OSError("down")]

    async def send(items):
        if errors:
            raise errors.pop()
        return items

    batcher = Batcher(send)
    outcomes = await asyncio.gather(*map(batcher.call, range(200)), return_exceptions=True)
    assert {str(outcome) for outcome in outcomes} == {"down"}
    assert await batcher.call(7) == 7
