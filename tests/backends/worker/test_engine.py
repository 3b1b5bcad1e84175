import pytest

from backends.worker.driving import PaperDecoder, answer_of, greedy, paper_answer
from backends.worker.serving import running, until
from crossdock_backends.worker.errors import RequestError
from crossdock_backends.worker.generator import Generator


@pytest.mark.parametrize(("priority", "first_step"), [(0, [7]), (100, [1, 2, 3])])
async def test_only_more_urgent_work_interrupts_a_running_step(priority, first_step):
    decoder = PaperDecoder()
    decoder.unpaused.clear()
    batch = greedy([1, 2, 3], 4, priority=100)
    async with running(Generator(decoder)) as engine:
        with engine.submit([batch]) as batch_results:
            await until(decoder.entered.is_set)
            with engine.submit([greedy([7], 1, priority=priority)]) as results:
                decoder.unpaused.set()
                await anext(results)
            assert len([result async for result in batch_results]) == 4
    assert [chunk.tokens for chunk in decoder.steps[0]] == [first_step]
    assert answer_of(batch) == paper_answer([1, 2, 3], 4)


async def test_a_stopped_engine_refuses_work():
    async with running(Generator(PaperDecoder())) as engine:
        engine.stop(RequestError("Stopped.", status=503))
        with pytest.raises(RequestError, match="Stopped"), engine.submit([greedy([1], 1)]):
            pytest.fail("the work was accepted")
