import pytest
from hypothesis import given
from hypothesis import strategies as st

from crossdock_policies.policy.durations import format_duration, parse_duration


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("500ms", 0.5), ("1h30m", 5400), ("30d", 2_592_000), ("1.5s", 1.5), (" 2 Hours ", 7200)],
)
def test_reads_durations_as_people_write_them(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["", "soon", "-1s", "1h30", "1,5s", "1y", "nan s", "99999d"])
def test_refuses_what_is_not_a_duration(text):
    with pytest.raises(ValueError, match="duration"):
        parse_duration(text)


def test_a_bare_number_asks_for_a_unit():
    with pytest.raises(ValueError, match="needs a unit, such as 24s, 24m or 24h"):
        parse_duration("24")


def test_formats_in_the_units_that_people_use():
    written = [format_duration(seconds) for seconds in (0, 0.5, 90, 86_400, 2_592_000)]
    assert written == ["0s", "500ms", "1m30s", "24h", "30d"]


@given(st.integers(0, 10**11))
def test_what_is_formatted_reads_back(milliseconds):
    seconds = milliseconds / 1000
    assert parse_duration(format_duration(seconds)) == pytest.approx(seconds, abs=1e-4)


@given(st.text("0123456789.hmsd -e", max_size=12) | st.text(max_size=12))
def test_any_text_gives_seconds_or_a_value_error(text):
    try:
        assert parse_duration(text) >= 0
    except ValueError as error:
        assert "duration" in str(error) or "unit" in str(error)
