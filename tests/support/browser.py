"""Real Chromium, which must be on PATH."""

import contextlib
import shutil

from playwright.async_api import async_playwright

_QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


@contextlib.asynccontextmanager
async def browser_page():
    names = ("chromium", "chromium-browser", "google-chrome")
    program = next(filter(None, map(shutil.which, names)), None)
    assert program, "This needs Chromium on PATH; on Debian: apt-get install chromium"
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=program, args=_QUIET)
        try:
            yield await browser.new_page()
        finally:
            await browser.close()


async def open_calm_dashboard(page, front):
    await page.goto(front.url)
    await page.locator("#status", has_text="All is well").wait_for()


async def wait_for_problem(page, text):
    await page.locator("#problems", has_text=text).wait_for(timeout=40_000)
