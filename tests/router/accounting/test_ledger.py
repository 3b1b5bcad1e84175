import pytest

from crossdock_router.accounting.ledger import periods_of

HOUR = 3600


@pytest.mark.parametrize("since", [1, 300, 1800, HOUR, 2 * HOUR])
@pytest.mark.parametrize("minute", [0, 3, 31, 59.9])
def test_a_short_period_is_covered_once_and_to_within_five_minutes(since, minute):
    now = 1000 * HOUR + minute * 60
    start, tables = periods_of(since, now)
    assert 0 <= now - since - start < 300
    covered = start
    for table in tables:
        size = {"ledger-step": 300, "ledger-hour": HOUR}[table.kind]
        assert int(table.period) * size == covered
        covered += size
    assert covered > now
