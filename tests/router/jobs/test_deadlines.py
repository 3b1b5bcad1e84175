"""A deadline can be a time of day, in the submitter's zone, or a timestamp."""

from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from crossdock import CrossdockError
from support.stack import job_file, policy


@pytest.fixture
async def front(stack, engine):
    front = await stack.router(policy(engine))
    await front.admin("DrainPool", pool="gpu", drain=True)
    return front


@pytest.mark.parametrize("zone", ["Asia/Tokyo", "America/Los_Angeles"])
async def test_a_time_of_day_is_the_next_one_in_the_submitters_zone(front, zone):
    due = (datetime.now(ZoneInfo(zone)) - timedelta(hours=1)).replace(second=0, microsecond=0)
    flags = "--deadline", f"{due:%H:%M}"
    ran = await front.cli("batch", "submit", "-", *flags, stdin=job_file(["a"]), TZ=zone)
    job = await front.client.get_job(ran.out.strip())
    assert job.deadline_at == pytest.approx((due + timedelta(days=1)).timestamp(), abs=5)


async def test_a_timestamp_works_everywhere(front):
    due = (datetime.now(UTC) + timedelta(hours=5)).replace(microsecond=0)
    job = await front.client.submit_job(job_file(["a"]), deadline=due)
    assert job.deadline_at == pytest.approx(due.timestamp(), abs=5)
    due += timedelta(hours=1)
    job = await front.client.update_job(job.id, deadline=due.isoformat())
    assert job.deadline_at == pytest.approx(due.timestamp(), abs=5)
    due += timedelta(hours=1)
    await front.post({"completion_window": f"{due:%Y-%m-%dT%H:%M:%SZ}"}, f"/v1/batches/{job.id}")
    assert (await front.client.get_job(job.id)).deadline_at == pytest.approx(due.timestamp(), abs=5)


async def test_a_deadline_that_is_past_or_unclear_is_refused(front):
    with pytest.raises(CrossdockError, match="already passed"):
        await front.client.submit_job(job_file(["a"]), deadline="2020-01-01T08:00Z")
    job = await front.client.submit_job(job_file(["a"]))
    reply = await front.post({"completion_window": "08:00"}, f"/v1/batches/{job.id}")
    assert reply.status == 400 and b"zone" in reply.content_bytes
    ran = await front.cli("batch", "submit", "-", "--deadline", "25:00", stdin=job_file(["a"]))
    assert ran.code == 2 and "25:00" in ran.err
