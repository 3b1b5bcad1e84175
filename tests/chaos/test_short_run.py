import sys

import pytest

from support.chaos.faults import unable_to_write
from support.chaos.run import run_chaos
from support.stack import job_file, policy
from support.waiting import until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the disk faults need prlimit")


@pytest.mark.full
async def test_every_kind_of_fault_leaves_every_line_with_one_lasting_result(stack):
    outcome = await run_chaos(stack, seed=1, fault_count=0)
    assert outcome.checker.violations == set()
    assert outcome.crashes == []
    assert len(outcome.faults) == 24 and outcome.checker.rereads > 1000
    assert outcome.checker.resumed() > 0


async def test_a_router_that_cannot_write_its_log_still_works(stack, engine):
    front = await stack.router_process(policy(engine), redis=await stack.redis())
    front.process.kill()
    front.process.spawn()
    with unable_to_write(front.process):
        await until(front.is_ready)
    await front.client._channel.channel_ready()
    assert (await front.run_job(job_file(["hi"])))[0].completed == 1
