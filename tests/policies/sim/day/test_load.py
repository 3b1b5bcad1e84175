from statistics import mean

import pytest

from crossdock_policies.sim.day.load import DayLoad, build_day


def test_a_short_day_keeps_the_rates_and_lengths():
    day = build_day(DayLoad(10, job_lines=72_000, due_seconds=7200), 1200)
    assert len(day.calls) == pytest.approx(12_000, rel=0.03)
    assert mean(call.output_tokens for call in day.calls) == pytest.approx(300, rel=0.03)
    assert sum(len(job.lines) for job in day.jobs) == 1000
    assert [job.deadline - job.submitted for job in day.jobs] == pytest.approx([100] * 4)
