import asyncio
import os

from support.stack import job_file, policy


async def test_the_check_of_a_large_file_yields_the_cpu_from_its_start(stack, engine, monkeypatch):
    front, seen = await stack.router(policy(engine)), []
    communicate = asyncio.subprocess.Process.communicate

    async def watched(process, order):
        seen.append((os.getpriority(os.PRIO_PROCESS, process.pid), os.getsid(process.pid)))
        return await communicate(process, order)

    monkeypatch.setattr(asyncio.subprocess.Process, "communicate", watched)
    await front.client.submit_job(job_file(["word " * 20_000], max_tokens=1))
    # Linux weighs a priority only against those of the same session.
    assert seen == [(19, os.getsid(0))]
