from support.stack import chat


async def test_fit_pool_reads_the_routers_record_and_says_when_it_is_too_short(front):
    for _ in range(3):
        await front.post(chat("one two three", stream=True))
    short = await front.cli("simulate", "--fit-pool", "gpu")
    assert "3 streamed calls had a prefill that overlapped no other; 20 are needed" in short.err
    assert "did you mean 'gpu'" in (await front.cli("simulate", "--fit-pool", "gpus")).err
