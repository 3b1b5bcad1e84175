import random

import pytest

from crossdock_router.accounting.canary import beside_a_canary, compare_canaries
from crossdock_router.telemetry.sums import Account, Sums


def side(via, times, errors=0, model="m", usd=1.0):
    pool, count = "tpu" if via == "canary" else "gpu", len(times)
    total, squares = sum(times), sum(time * time for time in times)
    work = Sums(count, 1000, usd=usd, attempts=count)
    work.streams, work.first_token_seconds, work.first_token_squares = count, total, squares
    account = Account("work", pool, "", model, "interactive", via)
    failed = Sums(errors, usd=errors / 10, attempts=errors, errors=errors)
    return {account: work, account._replace(kind="failed"): failed}


def test_each_side_has_its_own_figures_and_only_the_canarys_models():
    period = side("canary", [0.3] * 45, 5) | side("own", [0.1] * 900, usd=2)
    [found] = compare_canaries(beside_a_canary(period | side("own", [9.0] * 99, model="other")))
    canary, rest = found.canary, found.rest
    assert (canary.requests, canary.error_rate, rest.requests, rest.error_rate) == (50, 0.1, 900, 0)
    assert (canary.usd_per_million_tokens, rest.usd_per_million_tokens) == (1500, 2000)
    assert rest.mean_first_token_seconds == pytest.approx(0.1)
    assert (found.errors, found.first_token, found.output_token) == ("higher", "higher", "too few")


def test_an_hour_without_a_canary_is_no_part_of_the_comparison():
    assert beside_a_canary(side("own", [0.1] * 50)) == {}


@pytest.mark.parametrize(
    ("times", "errors", "verdicts"),
    [
        ([5.0] * 5, 5, ("too few", "too few")),
        ([0.1] * 29 + [5.0], 1, ("no clear difference", "no clear difference")),
        ([0.102] * 5000, 0, ("no clear difference", "no clear difference")),
        ([0.05] * 30, 0, ("no clear difference", "lower")),
    ],
)
def test_a_difference_is_claimed_only_on_enough_evidence(times, errors, verdicts):
    [found] = compare_canaries(side("canary", times, errors) | side("own", [0.1] * 10_000))
    assert (found.errors, found.first_token) == verdicts


def test_equal_sides_are_seldom_called_different():
    chance, claims = random.Random(0), 0

    def drawn(via, count):
        times = [chance.lognormvariate(-2, 0.5) for _ in range(count)]
        return side(via, times, sum(chance.random() < 0.02 for _ in times))

    for _ in range(200):
        [found] = compare_canaries(drawn("canary", 40) | drawn("own", 760))
        claims += bool({found.errors, found.first_token} & {"higher", "lower"})
    assert claims <= 6
