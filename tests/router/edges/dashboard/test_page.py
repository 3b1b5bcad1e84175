"""The dashboard in real Chromium, which must be on PATH."""

import asyncio
import os

import aiohttp
import pytest
from axe_playwright_python.async_playwright import Axe
from playwright.async_api import expect

from support.browser import browser_page
from support.engine import answers, chunk, event, is_test, sends
from support.stack import chat, job_file, keyed, policy, pool
from support.waiting import free_port, until

pytestmark = pytest.mark.full

HTML = "<img src=x onerror=alert(1)><script>alert(2)</script>"


@pytest.fixture
async def page():
    async with browser_page() as page:
        page.surprises, page.urls = [], []
        page.on("pageerror", lambda error: page.surprises.append(error))
        page.on("dialog", lambda dialog: page.surprises.append(dialog))
        page.on("request", lambda request: page.urls.append(request.url))
        expect.set_options(timeout=20_000)
        yield page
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
    await expect(page.locator("#costs")).to_contain_text("$2.00 a million tokens")
    await expect(page.locator("#costs")).to_contain_text("Pool tpu has no price")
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
    tenants = {name: keyed(name, admin=name == "infra") for name in ("infra", "search")}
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
    for card in ("#jobs", "#queues", "#costs"):
        await expect(page.locator(card)).to_contain_text("Unknown.")
    await expect(page.locator("#tiles .figure")).to_have_text(["unknown"] * 6)
    await expect(page.locator("#problems")).to_contain_text("Redis does not answer")
    await check_looks(page, "no-redis")


async def check_looks(page, name):
    """In both themes. With SCREENSHOTS set to a folder, it saves what it saw."""
    for theme in ("light", "dark"):
        await page.emulate_media(color_scheme=theme)
        found = (await Axe().run(page)).response["violations"]
        serious = [each for each in found if each["impact"] in ("serious", "critical")]
        assert [(each["id"], each["nodes"][0]["html"]) for each in serious] == []
        if folder := os.environ.get("SCREENSHOTS"):
            await page.screenshot(path=f"{folder}/{name}-{theme}.png", full_page=True)


async def test_a_killed_engine_and_a_stalled_one_show_at_the_top(page, stack, engine, tpu):
    other = await stack.engine()
    front = await stack.router(policy(pool(engine, other), tpu))
    await page.goto(front.url)
    await expect(page.locator("#status")).to_have_text("All is well")
    await other.stop()
    await expect(page.locator("#problems")).to_contain_text(f"{other.url} of pool gpu is ejected")
    await expect(page.locator("#pools")).to_contain_text(other.url)
    call = asyncio.create_task(front.post(chat("hold", stream=True)))
    await expect(page.locator("#problems")).to_contain_text("have stalled")
    await expect(page.locator("#status")).to_have_text("2 problems")
    await check_looks(page, "engines")
    engine.release.set()
    await call
    await other.start()
    await expect(page.locator("#status")).to_have_text("All is well")


async def test_trouble_comes_first_every_job_is_reached_and_a_selection_stays(page, stack, tpu):
    slow = await stack.engine(prefill=0.2)
    front = await stack.router(
        policy(pool(slow, max_concurrency=1), tpu, batch={"pools": ["tpu", "gpu"]})
    )
    failed = await front.client.submit_job(job_file(["reject"] * 3), pool="tpu")
    late = await front.client.submit_job(job_file(["a"] * 2000), pool="gpu", deadline=120)
    for _ in range(10):
        await front.client.submit_job(job_file(["hold"]), pool="tpu")
    await page.goto(front.url)
    first = page.locator("#jobs li").first
    await expect(first).to_contain_text("late")
    await expect(page.locator("#problems")).to_contain_text(late.id)
    await first.locator("code").select_text()
    await expect(first).not_to_have_text(await first.text_content())
    assert await page.evaluate("getSelection().toString()") == late.id
    await page.get_by_label("Next jobs").click()
    row = page.locator("#jobs li", has_text=failed.id)
    await expect(row).to_contain_text("every line failed")
    await expect(row).to_contain_text("3 failed: 3 ")
    await check_looks(page, "jobs")
    await page.get_by_label("Which jobs").select_option("ended")
    await expect(page.locator("#jobs code")).to_have_text([failed.id])


async def test_a_failed_call_a_resumed_one_and_a_run_can_be_found(page, stack, engine):
    front = await stack.router(policy(pool(engine, engine="vllm")))
    await front.post(chat("reject"), **{"x-request-id": "bad-1", "x-crossdock-run": "nightly"})
    dies = sends(event(chunk("a")), then_die=True)

    async def once(request, body):
        engine.script = None
        return await dies(request, body)

    engine.script = once
    await front.post(chat("a b c", stream=True), **{"x-request-id": "cut-1"})
    await page.goto(front.url)
    await page.get_by_label("Which calls").select_option("rejected")
    await expect(page.locator("#calls code")).to_have_text(["bad-1"])
    await expect(page.locator("#runs")).to_contain_text("nightly")
    await expect(page.locator("#tiles")).to_contain_text("Tokens kept1resumes: 1")
    await page.get_by_label("Request id").fill("cut-")
    await page.keyboard.press("Enter")
    await expect(page.locator("#calls")).to_contain_text("resumes: 1")
    await expect(page.locator("#calls")).to_contain_text(f"2. gpu {engine.url}")
    await check_looks(page, "calls")


async def test_a_canary_stands_beside_its_lane_and_a_pool_is_starting(page, stack, engine, tpu):
    canary = {"canary": {"pool": "trial", "share": "50%"}}
    rules = policy(engine, pool(start_time="10m"), interactive=canary)
    rules["pools"]["trial"] = pool(tpu)
    front = await stack.router(rules)
    await asyncio.gather(*(front.post(chat("a b", stream=True)) for _ in range(30)))
    await front.request("GET", "/scale/tpu")
    await front.client.submit_job(job_file(["a"]))
    await page.goto(front.url)
    await expect(page.locator("#canaries")).to_contain_text("Canary (trial)")
    await expect(page.locator("#canaries")).to_contain_text("The rest (gpu)")
    await expect(page.locator("#canaries")).to_contain_text("cost unknown")
    await expect(page.locator("#pools")).to_contain_text("1 starting")
    await expect(page.locator("#pools")).to_contain_text("A start takes about 10")
    await check_looks(page, "canary")


async def test_spend_adds_up_and_all_pools_and_versions_are_reached(page, stack, engine):
    price = {"usd_per_million_tokens": {"input": 1e6, "output": 1e6}}
    team = keyed("k", admin=True, usd_per_month=50)
    rules = policy(pool(engine, **price), tenants={"search": team})
    names = [f"europe-west4-reserved-h100-inference-{n}" for n in range(29)]
    many = {name: pool(engine, **price) for name in names}
    front = await stack.router(
        policy(pool(engine, **price), pool(engine, **price), tenants={"search": team})
    )
    for lane in ("interactive", "batch"):
        await front.post(chat("a"), authorization="Bearer k", **{"x-crossdock-lane": lane})
    rules["pools"] |= many
    for number in range(8):
        await front.apply(rules | {"aliases": {f"x{number}": "parrot"}}, key="k")
    await page.add_init_script("sessionStorage.setItem('key', 'k')")
    await page.goto(front.url)
    await expect(page.locator("#costs .amount")).to_have_text(["$2.00", "$2.00"])
    await expect(page.locator("#pools strong")).to_have_text(sorted(["gpu", *names]))
    await expect(page.locator("#budgets")).to_contain_text("$4.00 of $50.00")
    await page.get_by_label("Spend by").select_option("tenant")
    await page.get_by_label("Period").select_option("month")
    await expect(page.locator("#costs li")).to_contain_text(["search$4.00"])
    await page.get_by_label("Next versions").click()
    await expect(page.locator("#history strong")).to_have_text(["v3", "v2", "v1"])
    await check_looks(page, "many")
    await page.set_viewport_size({"width": 360, "height": 740})
    await until(lambda: page.evaluate("document.documentElement.scrollWidth <= 360"))
    await check_looks(page, "phone")


def fails_with(message):
    """A script that fails calls and passes the router's probes."""
    fails = answers(500, {"error": {"message": message}})

    async def script(request, body):
        return None if is_test(request) else await fails(request, body)

    return script


def tile(page, name):
    return page.locator("#tiles .card", has_text=name)


async def test_an_outage_of_redis_loses_no_call_and_shows_no_false_zero(page, stack, engine):
    redis, rules = await stack.redis(), policy(engine)
    front, other = await stack.router(rules, redis), await stack.router(rules, redis)
    await other.post(chat("a b c"))
    await page.goto(f"{front.url}/#id=call-")
    await expect(page.locator("#flow")).to_contain_text("1 call served")
    await expect(page.locator("#about")).to_contain_text("2 replicas")
    redis.kill()
    for number in range(3):
        await front.post(chat("a"), x_request_id=f"call-{number}")
        await page.wait_for_event("response", lambda reply: "dashboard/calls" in reply.url)
    await expect(page.locator("#flow")).to_contain_text("on this replica; others unknown")
    await expect(page.locator("#pools")).to_contain_text("their use is unknown")
    await expect(page.locator("#about")).to_contain_text("replicas unknown")
    await check_looks(page, "redis-down")
    await redis.start()
    await expect(page.locator("#calls code")).to_have_text(["call-2", "call-1", "call-0"])
    await expect(page.locator("#flow")).to_contain_text("4 calls served")
    await expect(page.locator("#flow")).to_contain_text("Redis came back empty")
    await check_looks(page, "redis-back")


async def test_a_tile_is_unknown_while_its_own_read_fails(page, front):
    async def without_report(route):
        state = await (await route.fetch()).json()
        await route.fulfill(json=state | {"report": None, "lines_left": None})

    await page.route("**/dashboard/state", without_report)
    await page.goto(front.url)
    for name in ("Tokens kept", "Spend", "Job lines left"):
        await expect(tile(page, name).locator(".figure")).to_have_text("unknown")
    await expect(tile(page, "Errors")).to_contain_text("0 of 0 calls")
    await page.unroute_all(behavior="ignoreErrors")


async def test_spend_by_label_is_sorted_by_cost_partly_known_and_remembered(page, stack, engine):
    def priced(usd):
        return pool(engine, usd_per_million_tokens={"input": usd * 1e6, "output": usd * 1e6})

    front = await stack.router(policy(pool(engine), priced(0.01)))
    await front.post(chat("a", metadata={"team": HTML}))
    await front.apply(policy(priced(5), priced(0.01)))
    await front.post(chat("a", metadata={"team": HTML}))
    await front.post(chat("a " * 50, metadata={"team": "wordy"}), x_crossdock_lane="batch")
    await page.goto(front.url)
    await expect(tile(page, "Spend").locator(".figure")).to_have_text("≥ $11.00")
    await page.get_by_label("Spend by").select_option("label:team")
    await page.get_by_label("Period").select_option("month")
    await page.reload()
    await expect(page.get_by_label("Period")).to_have_value("month")
    await expect(page.locator("#costs li strong")).to_have_text([HTML, "wordy", "no label team"])
    await expect(page.locator("#costs .amount")).to_have_text(["≥ $10.00", "$1.00", "unknown"])
    await expect(page.locator("#costs")).to_contain_text("of endpoint time and 1 attempt")
    await check_looks(page, "spend")


async def test_a_failure_outlasts_bad_requests_and_a_running_call_is_found(page, stack, engine):
    redis, rules = await stack.redis(), policy(engine)
    front, other = await stack.router(rules, redis), await stack.router(rules, redis)
    engine.script = fails_with("CUDA out of memory at 'swordfish'")
    await other.post(chat("swordfish"), x_request_id="real")
    engine.script = None
    for _ in range(10):
        await other.post(chat("hi", model="made-up"))
    await page.goto(front.url)
    await expect(page.locator("#calls code")).to_have_text(["real"])
    await expect(page.locator("#calls")).to_contain_text("CUDA out of memory at '[…]'")
    await expect(tile(page, "Errors")).to_contain_text("1 of 1 call · 0 of 0 lines")
    await check_looks(page, "failure")
    call = asyncio.create_task(other.post(chat("hold"), x_request_id="slow-1"))
    await page.get_by_label("Request id").fill("slow")
    await page.keyboard.press("Enter")
    await expect(page.locator("#calls .pill")).to_have_text("running")
    await check_looks(page, "running")
    engine.release.set()
    await call
    await expect(page.locator("#calls .pill")).to_have_text("ok")


async def test_callers_who_give_up_are_not_served_and_the_p95_is_not_green(page, stack, engine):
    front = await stack.router(policy(engine, interactive={"ttft_p95": "5s"}))
    await front.post(chat("a", stream=True))
    with pytest.raises(TimeoutError):
        body, timeout = chat("hold", stream=True), aiohttp.ClientTimeout(1.5)
        await front.request("POST", "/v1/chat/completions", json=body, timeout=timeout)
    await page.goto(front.url)
    await expect(tile(page, "First token")).to_contain_text("1 caller gave up")
    await expect(tile(page, "First token").locator(".figure")).to_have_class("figure bad")
    await expect(page.locator("#flow .node").first).to_contain_text("1 call served")
    await expect(page.locator("#calls .pill")).to_have_text("caller gave up")
    await check_looks(page, "gave-up")


async def test_thirty_pools_are_all_visible_and_chat_keeps_its_ribbon(page, stack, engine):
    names = [f"europe-west4-spot-{number}" for number in range(29)]
    rules = policy(engine, batch={"pools": names})
    rules["pools"] |= {name: pool(engine) for name in names}
    rules["pools"][names[-1]] = pool(f"http://127.0.0.1:{free_port()}")
    front = await stack.router(rules)
    await front.post(chat("a"))
    for name in names[:8]:
        await front.post(chat("a " * 50), x_crossdock_lane="batch", x_crossdock_pool=name)
    engine.script = fails_with("Its problem's next step names a command.")
    await front.post(chat("b"))
    await page.goto(front.url)
    await expect(page.locator("#flow .interactive .ribbon")).to_have_count(1)
    others = ["26 other pools", "1 in trouble", "batch · 500 tokens"]
    await expect(page.locator("#flow .node:last-child").last.locator("> *")).to_have_text(others)
    await expect(page.locator("#pools li")).to_have_count(30)
    assert await page.locator("#pools").evaluate("card => card.scrollHeight <= card.clientHeight")
    ribbons = await page.locator("#flow svg").bounding_box()
    for label in await page.locator(".flow-label").all():
        assert (await label.bounding_box())["x"] >= ribbons["x"] + ribbons["width"]
    await expect(page.locator("#problems code").first).to_contain_text("crossdock")
    await expect(page.locator("main")).not_to_contain_text("`")
    await check_looks(page, "thirty")
    await page.set_viewport_size({"width": 360, "height": 740})
    await check_looks(page, "thirty-phone")


async def test_clicking_past_the_last_page_of_jobs_stays_on_it(page, front):
    for _ in range(9):
        await front.client.submit_job(job_file(["hold"]))
    await page.goto(front.url)
    await expect(page.locator("#jobs li")).to_have_count(8)
    await page.get_by_label("Next jobs").evaluate("next => { next.click(); next.click(); }")
    await expect(page.locator("#jobs li")).to_have_count(1)
    await expect(page.get_by_label("Next jobs")).to_be_disabled()
    await page.get_by_label("Previous jobs").click()
    await expect(page.locator("#jobs li")).to_have_count(8)
    await page.get_by_label("Which jobs").select_option("ended")
    await expect(page.locator("#jobs")).to_have_text("No job has ended.")
