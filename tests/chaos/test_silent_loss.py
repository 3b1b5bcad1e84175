"""Endpoints that go silent, and faults on another replica, as the dashboard shows them."""

import shutil

import pytest

from support.browser import browser_page
from support.chaos.silent_loss import WAYS, lose
from support.chaos.visible_faults import FAULTS, Scene

pytestmark = pytest.mark.full


@pytest.mark.skipif(not shutil.which("ip"), reason="the network namespaces need iproute2")
@pytest.mark.parametrize("way", WAYS)
async def test_work_leaves_a_silent_engine_and_no_answer_changes(way):
    assert (await lose(way))["wrong_answers"] == 0


@pytest.mark.parametrize("fault", FAULTS)
async def test_a_fault_on_one_replica_shows_on_the_others_page(stack, fault):
    async with browser_page() as page:
        await (await Scene().start(stack)).seconds_until_shown(page, fault)
        assert "All is well" not in await page.locator("#status").inner_text()
