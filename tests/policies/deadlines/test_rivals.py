import pytest


def two_tenants(drive, **changes):
    """The pool does two lines a second. Tenant a has 100 lines, and b far more."""
    driver = drive(**changes)
    driver.measure("batch", seconds=1)
    driver.job("large", lines=10_000, tenant="b")
    driver.job("soon", lines=100, due_in=70, tenant="a")
    return driver


@pytest.mark.parametrize(("settings", "seconds"), [({}, 100), ({"urgent_weight": 10}, 55)])
def test_a_forecast_counts_on_the_tenants_share_alone(drive, tenants, settings, seconds):
    driver = two_tenants(drive, tenants=tenants(a=settings, b={}))
    forecast = driver.ask("forecasts")["soon"]
    assert forecast.finish_at - driver.now == pytest.approx(seconds, abs=3)


def test_a_pool_is_asked_to_be_large_enough_for_the_share_to_meet_the_deadline(drive):
    needed = two_tenants(drive).ask("needed_endpoints")["tpu"]
    assert needed == pytest.approx(100 / (70 * 0.9), rel=0.05)
