import os
import sys
from collections import Counter

import pytest

from support.chaos.faults import unable_to_write
from support.chaos.run import run_chaos
from support.stack import job_file, policy
from support.waiting import until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the disk faults need prlimit")


@pytest.mark.full
async def test_every_kind_of_fault_leaves_every_line_with_one_lasting_result(stack):
    """Each kind of fault occurs once. `make chaos` sets FAULTS, to go on for longer."""
    seed, faults = int(os.environ.get("SEED", 1)), int(os.environ.get("FAULTS", 0))
    outcome = await run_chaos(stack, seed, faults, say=print)
    jobs = outcome.checker.jobs
    print(f"{outcome.faults.total()} faults with seed {seed}; the logs are in {stack.folder}")
    print(f"Jobs: {dict(Counter(job.final_status for job in jobs))}")
    print(f"{sum(len(job.prompts) for job in jobs):,} lines, {outcome.checker.resumed():,} resumed")
    print(f"Results were read again {outcome.checker.rereads:,} times")
    assert outcome.checker.violations == set()
    assert outcome.crashes == []
    assert len(outcome.faults) == 24 and outcome.checker.rereads > 1000
    assert outcome.checker.resumed() > 0


@pytest.mark.full
async def test_a_router_that_cannot_write_its_log_still_works(stack, engine):
    front = await stack.router_process(policy(engine), redis=await stack.redis())
    front.process.kill()
    front.process.spawn()
    with unable_to_write(front.process):
        await until(front.is_ready)
    await front.client._channel.channel_ready()
    assert (await front.run_job(job_file(["hi"])))[0].completed == 1
