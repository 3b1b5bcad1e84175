"""Runs examples/mixed-fleet.yaml on engines that know only their own names and contexts."""

import json
from collections import Counter
from pathlib import Path

import openai
import pytest
import yaml
from aiohttp import web

from crossdock import CrossdockError
from support.engine import Engine, answers
from support.stack import chat, collect, job_file, policy, pool
from support.waiting import until

EXAMPLE = Path(__file__).parents[2] / "examples" / "mixed-fleet.yaml"
EU = {"gpu-eu", "tpu-eu"}
TOOLS = [{"type": "function", "function": {"name": "f", "description": "far " * 9000}}]


class Strict(Engine):
    async def answer(self, request, body):
        if body["model"] not in self.models:
            return web.json_response({"error": {"message": "no such model"}}, status=404)
        return await super().answer(request, body)


class Fleet:
    async def start(self, stack, monkeypatch):
        self.rules, self.engines = yaml.safe_load(EXAMPLE.read_text()), {}
        for name, each in self.rules["pools"].items():
            models, context = each["models"].values(), each["context"]
            self.engines[name] = await stack.engine(Strict, models=models, context=context)
            each["endpoints"] = [self.engines[name].url]
        for name in ("hosted", "infra", "search", "health"):
            monkeypatch.setenv(f"{name.upper()}_KEY", name)
        self.front = await stack.router(self.rules)
        return self

    def used(self):
        return {name for name, engine in self.engines.items() if engine.seen}

    async def call(self, text="a b c", key="search", headers=None, **fields):
        body = chat(text, **{"model": "big"} | fields)
        return await self.front.post(body, authorization=f"Bearer {key}", **headers or {})

    async def pools(self, count, **options):
        replies = [await self.call(**options) for _ in range(count)]
        assert {reply.status for reply in replies} == {200}
        return Counter(reply.headers["x-crossdock-pool"] for reply in replies)

    async def job(self, prompts, key="search", fields=None, **options):
        self.front.client = self.front.client_for(key)
        data = job_file(prompts, **{"model": "big", "max_tokens": 2} | (fields or {}))
        job, results = await self.front.run_job(data, **options)
        assert job.completed == len(prompts)
        return results


@pytest.fixture
async def fleet(stack, monkeypatch):
    return await Fleet().start(stack, monkeypatch)


def pools_of(results):
    return {result["crossdock"]["pool"] for result in results}


async def test_every_answer_has_the_callers_name_for_the_model(fleet):
    results = await fleet.job(["a b"] * 20)
    assert {result["response"]["body"]["model"] for result in results} == {"big"}
    client, asked = fleet.front.openai_for("search"), chat("a b c d e", model="big")
    assert (await client.chat.completions.create(**asked)).model == "big"
    for more in ({}, {"n": 2}):
        chunks = await collect(await client.chat.completions.create(**asked, **more, stream=True))
        assert {chunk.model for chunk in chunks} == {"big"}
        texts = [c.choices[0].delta.content or "" for c in chunks if not c.choices[0].index]
        assert "".join(texts) == "a b c d e"
    events = await collect(await client.responses.create(model="big", input="a b", stream=True))
    assert events[-1].response.model == "big"


async def test_long_lines_go_straight_to_a_context_that_fits(fleet):
    results = await fleet.job(["far " * (9000 if n % 5 < 2 else 200) for n in range(20)])
    assert pools_of(results[:2]) <= {"gpu-us", "gpu-eu"}
    assert sum(len(engine.seen) for engine in fleet.engines.values()) == 20
    assert {"tpu-us", "tpu-eu"} & pools_of(results)


async def test_tools_and_max_tokens_count_towards_the_context(fleet):
    batch = {"x-crossdock-lane": "batch"}
    for fields in ({"tools": TOOLS}, {"max_tokens": 9000}):
        assert set(await fleet.pools(1, headers=batch, **fields)) <= {"gpu-us", "gpu-eu"}


async def test_a_prompt_that_was_underestimated_moves_up_and_teaches_the_router(fleet):
    dense, batch = "a " * 9000, {"x-crossdock-lane": "batch"}
    assert set(await fleet.pools(3, text=dense, headers=batch, max_tokens=1)) <= {
        "gpu-us",
        "gpu-eu",
    }
    assert len(fleet.engines["tpu-us"].seen + fleet.engines["tpu-eu"].seen) == 1
    assert await fleet.pools(1, text="a " * 40_000, max_tokens=1) == {"hosted": 1}


async def test_only_an_engine_refuses_a_prompt_as_too_long(fleet):
    assert await fleet.pools(1, text="x" * 800_000) == {"hosted": 1}
    reply = await fleet.call("a " * 140_000)
    assert (reply.status, (await reply.json())["error"]["code"]) == (400, "context_length_exceeded")


async def test_a_dry_run_names_the_lines_that_fit_nowhere(fleet):
    data = job_file(["a", "far " * 40_000, "far " * 9000, "far " * 50_000], model="big")
    job = await fleet.front.client_for("search").submit_job(data, dry_run=True)
    assert "32,768 tokens), and will probably fail: 2, 4." in job.warnings[0]


async def test_a_field_goes_only_where_it_is_honoured(fleet):
    for fields in ({"presence_penalty": 1}, {"seed": 1}, {"logit_bias": {"5": 1}}):
        assert pools_of(await fleet.job(["a"] * 4, fields=fields)) <= {"gpu-us", "gpu-eu"}
    harmless = {"seed": 1, "temperature": 0, "repetition_penalty": 1.0, "min_p": 0}
    assert pools_of(await fleet.job(["a"], fields=harmless)) <= {"tpu-us", "tpu-eu"}
    pinned = {"x-crossdock-pool": "tpu-us", "x-crossdock-lane": "batch"}
    reply = await fleet.call(headers=pinned, min_p=0.1)
    assert reply.status == 400
    assert "tpu-us lacks min_p" in (await reply.json())["error"]["message"]


async def test_a_rule_after_a_lane_rule_keeps_work_in_its_region(fleet):
    label = {"region": "eu"}
    await fleet.pools(20, model="coder", metadata=label)
    await fleet.pools(40, metadata=label)
    await fleet.job(["a"] * 20, labels=label)
    await fleet.job(["a"] * 20, fields={"metadata": label})
    assert pools_of(await fleet.job(["a"] * 5, labels=label, eval=True)) == {"tpu-eu"}
    assert fleet.used() == EU


async def submit_under(fleet, when, headers):
    await fleet.front.apply(
        fleet.rules | {"classify": [{"name": "home", "when": when, "pools": sorted(EU)}]},
        key="infra",
    )
    client, data = fleet.front.openai_for("search"), job_file(["a"] * 20, model="big")
    file = await client.files.create(file=("in.jsonl", data), purpose="batch")
    asked = {"endpoint": "/v1/chat/completions", "completion_window": "24h"}
    return await client.batches.create(input_file_id=file.id, extra_headers=headers, **asked)


@pytest.mark.parametrize(
    "when", ['headers["x-region"] == "eu"', 'headers.exists(name, name.endsWith("-region"))']
)
async def test_a_rule_on_headers_binds_a_job(fleet, when):
    job = await submit_under(fleet, when, {"x-region": "eu"})
    assert (await fleet.front.client_for("search").wait_for_job(job.id)).completed == 20
    assert fleet.used() <= EU


@pytest.mark.parametrize(
    ("name", "text"), [("x-session-region", "eu"), ("x-region", "far " * 200 + "eu")]
)
async def test_a_job_is_refused_if_it_cannot_keep_a_header_that_binds_it(fleet, name, text):
    with pytest.raises(openai.BadRequestError, match=f"'home' .* the header {name},"):
        await submit_under(fleet, f'headers["{name}"].endsWith("eu")', {name: text})
    assert not fleet.used()


async def test_a_tenant_is_held_to_its_pools_and_models(fleet):
    await fleet.pools(40, key="health")
    await fleet.job(["a"] * 20, key="health")
    assert (await fleet.call("a " * 40_000, key="health")).status == 400  # and no hosted fallback
    assert (await fleet.call(key="health", headers={"x-crossdock-pool": "gpu-us"})).status == 403
    assert (await fleet.call(key="health", model="coder")).status == 403
    with pytest.raises(CrossdockError, match="may not use 'coder'"):
        await fleet.job(["a"], key="health", fields={"model": "coder"})
    assert fleet.used() == EU
    assert [m.id for m in (await fleet.front.openai_for("health").models.list()).data] == ["big"]


async def test_a_new_rule_binds_a_job_that_is_running(fleet):
    client = fleet.front.client_for("search")
    job = await client.submit_job(job_file(["hold"] * 8, model="big"), labels={"team": "x"})
    await until(lambda: sum(engine.running for engine in fleet.engines.values()) == 8)
    assert fleet.engines["tpu-us"].running
    rule = {"name": "x", "when": 'labels.team == "x"', "pools": ["tpu-eu"]}
    edit = await fleet.front.apply(fleet.rules | {"classify": [rule]}, key="infra")
    assert any("loses gpu-eu, gpu-us, tpu-us" in change for change in edit.changes)
    await until(lambda: fleet.engines["tpu-eu"].running == 8)
    fleet.engines["tpu-eu"].release.set()
    assert (await client.wait_for_job(job.id, timeout=30)).lines_by_pool == {"tpu-eu": 8}


async def test_the_canary_gets_its_share_and_no_evals(fleet):
    assert 5 <= (await fleet.pools(120))["tpu-us"] <= 7
    evals = {"x-crossdock-eval": "true", "x-crossdock-lane": "interactive"}
    assert await fleet.pools(40, headers=evals) == {"gpu-us": 40}


@pytest.mark.parametrize("status", [400, 500])
async def test_a_call_that_the_canary_fails_falls_back(fleet, status):
    fleet.engines["tpu-us"].script = answers(status, {"error": {"message": "no"}})
    assert set(await fleet.pools(40)) <= {"gpu-us", "gpu-eu"}
    assert fleet.engines["tpu-us"].seen


async def test_the_hosted_api_stands_in_for_gpus_that_are_down(fleet):
    for name in ("gpu-us", "gpu-eu"):
        await fleet.engines[name].stop()
    reply = await fleet.call()
    assert (reply.headers["x-crossdock-pool"], json.loads(reply.content_bytes)["model"]) == (
        "hosted",
        "big",
    )


async def test_scale_knows_how_long_a_tpu_takes_to_start(fleet):
    async def start_seconds():
        key = {"authorization": "Bearer infra"}
        reply = await fleet.front.request("GET", "/scale/tpu-eu", headers=key)
        return (await reply.json()).get("start_seconds")

    assert await until(start_seconds) == 600


@pytest.mark.parametrize(("choice", "status"), [("auto", 200), ("required", 400), ("none", 400)])
async def test_a_tool_choice_is_not_sent_to_an_engine_that_ignores_it(
    stack, engine, choice, status
):
    front = await stack.router(policy(pool(engine, engine="transformers")))
    tools = [{"type": "function", "function": {"name": "f"}}]
    assert (await front.post(chat("hi", tools=tools, tool_choice=choice))).status == status
