"""The dashboard in real Chromium, which must be on PATH."""

import hashlib
import shutil

import pytest
from playwright.async_api import async_playwright, expect

from support.stack import chat, job_file, policy, pool

pytestmark = pytest.mark.full

HTML = "<img src=x onerror=alert(1)><script>alert(2)</script>"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


@pytest.fixture
async def page():
    names = ("chromium", "chromium-browser", "google-chrome")
    program = next(filter(None, map(shutil.which, names)), None)
    assert program, "These tests need Chromium on PATH; on Debian: apt-get install chromium"
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=program, args=QUIET)
        page = await browser.new_page()
        page.surprises, page.urls = [], []
        page.on("pageerror", lambda error: page.surprises.append(error))
        page.on("dialog", lambda dialog: page.surprises.append(dialog))
        page.on("request", lambda request: page.urls.append(request.url))
        expect.set_options(timeout=20_000)
        yield page
        await browser.close()
        assert page.surprises == []


async def test_it_follows_traffic_jobs_costs_and_edits_without_a_reload(page, stack, engine, tpu):
    price = {"usd_per_million_tokens": {"input": 2, "output": 2}}
    rules = policy(pool(engine, **price), tpu, interactive={"ttft_p95": "500ms"})
    front = await stack.router(rules)
    await page.goto(front.url)
    await expect(page.locator("#jobs")).to_have_text("No jobs yet.")
    await front.post(chat("a b c", stream=True))
    await front.client.submit_job(job_file(["done", "hold"]), labels={"note": HTML})
    await front.apply(rules | {"aliases": {"x": "parrot"}}, author=HTML, note=HTML)

    await expect(page.locator("#flow")).to_contain_text("6 tokens")
    await expect(page.locator("#first-token")).to_contain_text("goal 500 ms")
    await expect(page.locator("#first-token .series")).to_have_count(2)
    await expect(page.locator("#jobs")).to_contain_text("1 of 2")
    await expect(page.locator("#jobs")).to_contain_text(f"note={HTML}")
    await expect(page.locator("#history")).to_contain_text(HTML)
    await expect(page.locator("#costs .figure")).to_have_text(["$2.00", "unknown"])
    assert await page.locator("main img, main script").count() == 0
    assert all(url.startswith(front.url) for url in page.urls)
    tpu.release.set()
    await expect(page.locator("#jobs")).to_contain_text("completed")
    await front.stop()
    await expect(page.locator("#status")).to_have_text("Offline")


async def test_it_fits_a_phone_and_has_a_dark_theme(page, front):
    await front.client.submit_job(job_file(["hold"]), labels={"long": "x" * 300})
    await page.set_viewport_size({"width": 360, "height": 740})
    brightness = {}
    for theme in ("light", "dark"):
        await page.emulate_media(color_scheme=theme)
        await page.goto(front.url)
        await expect(page.locator("#jobs")).to_contain_text("0 of 1")
        assert await page.evaluate("document.documentElement.scrollWidth") <= 360
        colour = await page.evaluate("getComputedStyle(document.body).backgroundColor")
        brightness[theme] = int(colour.removeprefix("rgb(").partition(",")[0])
    assert brightness["dark"] < 50 < 200 < brightness["light"]


async def test_with_tenants_it_asks_for_an_admin_key(page, stack, engine):
    tenants = {
        name: {"key_sha256": hashlib.sha256(name.encode()).hexdigest(), "admin": name == "infra"}
        for name in ("infra", "search")
    }
    front = await stack.router(policy(engine, tenants=tenants))
    await page.goto(front.url)
    for key, message in (("wrong", "matches no tenant"), ("search", "needs an admin key")):
        await page.get_by_label("Admin key").fill(key)
        await page.keyboard.press("Enter")
        await expect(page.locator("#key-error")).to_contain_text(message)
        await expect(page.locator("main")).to_be_hidden()
    await page.get_by_label("Admin key").fill("infra")
    await page.keyboard.press("Enter")
    await expect(page.locator("#flow")).to_contain_text("gpu")
    assert not any("infra" in url for url in page.urls)


async def test_without_redis_it_says_so_and_still_shows_the_pools(page, stack, engine):
    redis = await stack.redis()
    front = await stack.router(policy(engine), redis)
    redis.kill()
    await page.goto(front.url)
    await expect(page.locator("#problem")).to_contain_text("Redis")
    await expect(page.locator("#flow")).to_contain_text("1/1 up")
