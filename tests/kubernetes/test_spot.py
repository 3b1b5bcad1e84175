"""Spot pods that are reclaimed in mid-job, beside a pool on demand."""

import pytest

from support.kubernetes import spot

pytestmark = pytest.mark.full
install = spot.install


@pytest.mark.parametrize("notice_seconds", [15, 0])
def test_the_deadline_holds_when_spot_is_reclaimed_and_stays_away(sandbox, notice_seconds):
    found = sandbox.run(spot.lose_spot, notice_seconds)
    assert found["failures"] == [] and found["spare_seconds"] > 0
    assert found["lines_by_pool"].keys() == {"spot", "tpu"}
    assert found["problems"] == []
    assert found["generated_twice"] < 0.01
