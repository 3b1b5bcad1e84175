"""Render, generate and derender, on a model that has learned its answers by heart."""

import dataclasses
from unittest.mock import ANY

import pytest

from backends.worker.serving import events, served
from crossdock_backends.worker.loading import load_model
from crossdock_backends.worker.settings import Settings
from support import parrot

CHAT, GENERATE = "/v1/chat/completions", "/inference/v1/generate"
RENDER, DERENDER = f"{CHAT}/render", f"{CHAT}/derender"
CALL = '<tool_call>\n{"name": "moor", "arguments": {"quay": %d}}\n</tool_call>'
ANSWERS = {
    "When?": "The ferry sails at noon. Then it rests.",
    "Where?": "To 港 by 🚢.",
    "Moor both.": f"If a < b: {CALL % 1}\n{CALL % 2}",
}
QUAY = {"type": "object", "properties": {"quay": {"enum": [1, 2]}}, "required": ["quay"]}
TOOLS = [{"type": "function", "function": {"name": "moor", "parameters": QUAY}}]
BEGUN = [{"role": "user", "content": "When?"}, {"role": "assistant", "content": "The ferry"}]


def chat(question="When?", **fields):
    messages = [{"role": "user", "content": question}]
    return {"model": "tiny", "messages": messages, "temperature": 0} | fields


CHATS = {
    "text": chat(),
    "characters": chat("Where?", return_token_ids=True),
    "limit in a character": chat("Where?", max_tokens=4),
    "stop": chat(stop=["never", "noon. Th"]),
    "kept stop": chat(stop="noon. Th", include_stop_str_in_output=True),
    "nearly a stop": chat(stop="noon. Then we"),
    "logprobs": chat(logprobs=True, top_logprobs=2),
    "tools": chat("Moor both.", tools=TOOLS, tool_choice="auto"),
    # The model has learned two calls, so only the grammar keeps it from writing the second.
    "one call": chat("Moor both.", tools=TOOLS, parallel_tool_calls=False),
    "schema": chat(response_format={"type": "json_object"}, max_tokens=8),
    "continued": chat(messages=BEGUN, continue_final_message=True, add_generation_prompt=False),
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parrot")
    parrot.train(folder, ANSWERS)
    return load_model(Settings("torch", str(folder), "cpu", served_name="tiny", kv_tokens=4096))


@pytest.fixture
async def worker(model):
    async with served(model) as serving:
        yield serving


async def post(worker, path, body, status=200):
    async with worker.http.post(path, json=body) as reply:
        assert reply.status == status, await reply.text()
        return (
            await reply.json() if reply.content_type == "application/json" else await events(reply)
        )


def resumed(rendered, written, **sampling):
    sampling = rendered["sampling_params"] | sampling
    sampling["max_tokens"] -= len(written)
    return rendered | {"token_ids": rendered["token_ids"] + written, "sampling_params": sampling}


def to_derender(body, rendered, *choices, **generated):
    return {
        "model": "tiny",
        "generate_response": {"request_id": rendered["request_id"], "choices": choices} | generated,
        "prompt_tokens": len(rendered["token_ids"]),
        "prompt_token_ids": rendered["token_ids"],
        "chat_request": body,
    }


def alike(value):
    """What equals a reply, but for its ids, time, cache hits and rounding."""
    if isinstance(value, dict):
        varying = ("id", "created", "cached_tokens")
        return {key: ANY if key in varying else alike(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(alike, value))
    return pytest.approx(value, abs=1e-4) if isinstance(value, float) else value


async def test_the_model_gives_the_answers_that_it_learned(worker):
    for question, answer in ANSWERS.items():
        reply = await post(worker, CHAT, chat(question))
        assert reply["choices"][0]["message"]["content"] == answer
    (choice,) = (await post(worker, CHAT, CHATS["tools"]))["choices"]
    arguments = [call["function"]["arguments"] for call in choice["message"]["tool_calls"]]
    assert arguments == ['{"quay": 1}', '{"quay": 2}']


@pytest.mark.parametrize("body", CHATS.values(), ids=CHATS)
async def test_an_answer_cut_at_any_token_equals_the_plain_call(worker, body):
    plain, rendered = await post(worker, CHAT, body), await post(worker, RENDER, body)
    (whole,) = (await post(worker, GENERATE, rendered))["choices"]
    assert len(whole["token_ids"]) == plain["usage"]["completion_tokens"]
    for cut in range(len(whole["token_ids"])):
        written = whole["token_ids"][:cut]
        rest = await post(worker, GENERATE, resumed(rendered, written))
        assert rest["usage"]["prompt_tokens"] == len(rendered["token_ids"]) + cut
        (choice,) = rest["choices"]
        assert written + choice["token_ids"] == whole["token_ids"]
        assert choice["stop_reason"] == plain["choices"][0]["stop_reason"]
        choice["token_ids"][:0] = written
        if whole["logprobs"]:
            choice["logprobs"]["content"][:0] = whole["logprobs"]["content"][:cut]
        request = to_derender(body, rendered, choice, usage=rest["usage"])
        assert await post(worker, DERENDER, request) == alike(plain)


@pytest.mark.parametrize("name", ["characters", "nearly a stop", "tools"])
async def test_unfinished_ids_give_the_plain_call_with_that_limit(worker, name):
    body = CHATS[name]
    rendered = await post(worker, RENDER, body)
    ids = (await post(worker, GENERATE, rendered))["choices"][0]["token_ids"]
    for cut in range(0, len(ids), 1 + len(ids) // 16):
        choice = {"index": 0, "token_ids": ids[:cut], "finish_reason": "length"}
        reply = await post(worker, DERENDER, to_derender(body | {"stream": True}, rendered, choice))
        assert reply == alike(await post(worker, CHAT, body | {"max_tokens": cut}))
        assert reply["id"] == rendered["request_id"]


async def test_seeded_choices_and_their_unlikely_tokens_equal_the_plain_calls(worker):
    body = chat(n=3, seed=5, temperature=2, max_tokens=6, logprobs=True, top_logprobs=2)
    rendered = await post(worker, RENDER, body)
    choices = (await post(worker, GENERATE, rendered))["choices"]
    entries = [entry for choice in choices for entry in choice["logprobs"]["content"]]
    assert all(entry["top_logprobs"][0]["token_id"] == entry["token_id"] for entry in entries)
    assert {len(entry["top_logprobs"]) for entry in entries} == {2, 3}
    reply = await post(worker, DERENDER, to_derender(body, rendered, *choices))
    assert reply == alike(await post(worker, CHAT, body))


async def test_render_gives_the_effective_limit_and_only_the_parameters_that_were_set(worker):
    usual = await post(worker, RENDER, CHATS["tools"])
    room = parrot.CONTEXT_TOKENS - len(usual["token_ids"])
    assert usual["sampling_params"] == {"temperature": 0, "max_tokens": room}
    assert (usual["model"], usual["priority"], usual["cache_salt"]) == ("tiny", 0, None)
    sampling = {"temperature": 0.5, "seed": 0, "presence_penalty": 1, "max_tokens": 9}
    rendered = await post(worker, RENDER, chat(**sampling, stop=".", priority=100, cache_salt="a"))
    assert rendered["sampling_params"] == sampling | {"stop": ["."]}
    assert (rendered["priority"], rendered["cache_salt"]) == (100, "a")


async def test_a_stream_sends_its_first_token_alone_and_ends_with_versions_and_usage(worker):
    rendered = await post(worker, RENDER, chat())
    streaming = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, usage, done = await post(
        worker, GENERATE, resumed(rendered, [], stream_interval=4) | streaming
    )
    choices = [chunk["choices"][0] for chunk in chunks]
    assert [len(choice["token_ids"]) for choice in choices] == [1, 4, 4, 2]
    assert [choice["finish_reason"] for choice in choices] == [None, None, None, "stop"]
    assert choices[-1]["weight_versions"] == [{"version": "default", "start": 0, "end": 11}]
    assert {chunk["request_id"] for chunk in [*chunks, usage]} == {rendered["request_id"]}
    assert (usage["choices"], usage["usage"]["completion_tokens"], done) == ([], 11, "[DONE]")


async def test_generate_takes_ids_that_render_did_not_give(worker, model):
    prompt = (await post(worker, RENDER, chat()))["token_ids"]
    body = {"token_ids": prompt, "sampling_params": {"temperature": 0, "seed": None}}
    ids = (await post(worker, GENERATE, body))["choices"][0]["token_ids"]
    text = await post(worker, "/detokenize", {"model": "tiny", "tokens": ids})
    assert text == {"prompt": ANSWERS["When?"] + parrot.END}


async def test_chat_and_completions_say_what_stopped_them_and_which_weights_wrote(worker, model):
    body = chat(stop=" at", return_weight_versions=True)
    prompt = (await post(worker, RENDER, body))["token_ids"]
    completion = body | {"messages": None, "prompt": prompt}
    for path, asked in ((CHAT, body), ("/v1/completions", completion)):
        *_, last_chunk, _ = await post(worker, path, asked | {"stream": True})
        for reply in (await post(worker, path, asked), last_chunk):
            (choice,) = reply["choices"]
            assert choice["stop_reason"] == " at"
            assert choice["weight_versions"] == [{"version": "default", "start": 0, "end": 4}]
            assert reply["system_fingerprint"] == model.fingerprint


async def test_only_an_end_token_other_than_the_tokenizers_is_a_stop_reason(model):
    (period,) = model.tokenizer.encode(".")
    for extra, reason in (set(), None), ({period}, period):
        async with served(
            dataclasses.replace(model, end_tokens=model.end_tokens | extra)
        ) as worker:
            (choice,) = (await post(worker, CHAT, chat()))["choices"]
        assert (choice["finish_reason"], choice["stop_reason"]) == ("stop", reason)


async def test_stop_token_ids_end_an_answer_on_both_routes(worker):
    (whole,) = (await post(worker, CHAT, chat(return_token_ids=True)))["choices"]
    stop = whole["token_ids"][2]
    body = chat(stop_token_ids=[stop], ignore_eos=True, return_token_ids=True)
    (choice,) = (await post(worker, CHAT, body))["choices"]
    assert (choice["token_ids"], choice["stop_reason"]) == (whole["token_ids"][:3], stop)
    (generated,) = (await post(worker, GENERATE, await post(worker, RENDER, body)))["choices"]
    assert (generated["token_ids"], generated["finish_reason"]) == (choice["token_ids"], "stop")


async def test_bad_input_is_refused_by_the_name_of_its_field(worker, model):
    body = CHATS["tools"] | {"logprobs": True}
    rendered, encode = await post(worker, RENDER, body), model.tokenizer.encode
    broken, choices = encode("<tool_call> noon"), "generate_response.choices"
    other_token = {"content": [{"token_id": 6, "logprob": 0}]}
    sound = to_derender(body, rendered, {"token_ids": [5]})
    for path, request, param in [
        (RENDER, chat(min_tokens=3), "min_tokens"),
        (GENERATE, {"token_ids": [5]}, "sampling_params"),
        (GENERATE, rendered | {"token_ids": []}, "token_ids"),
        (GENERATE, rendered | {"token_ids": [5]}, "token_ids"),
        (GENERATE, rendered | {"output_mode": "text"}, "output_mode"),
        (GENERATE, resumed(rendered, [model.vocab_size]), "token_ids"),
        (GENERATE, resumed(rendered, broken), "token_ids"),
        (GENERATE, resumed(rendered, encode(parrot.END)), "token_ids"),
        (GENERATE, rendered | {"token_ids": [5] * 5000}, "token_ids"),
        (GENERATE, resumed(rendered, [], temperature="hot"), "temperature"),
        (GENERATE, resumed(rendered, [], structured_outputs={"regex": "a"}), "structured_outputs"),
        (DERENDER, sound | {"chat_request": None}, "chat_request"),
        (DERENDER, sound | {"stream": True}, "stream"),
        (DERENDER, sound | {"prompt_token_ids": [-1]}, "prompt_token_ids"),
        (DERENDER, to_derender(body, rendered), choices),
        (DERENDER, to_derender(body, rendered, {"token_ids": [-1]}), choices),
        (DERENDER, to_derender(body, rendered, {"token_ids": broken}), choices),
        (
            DERENDER,
            to_derender(body, rendered, {"token_ids": [5], "logprobs": other_token}),
            choices,
        ),
        ("/detokenize", {"tokens": [-1]}, "tokens"),
        ("/detokenize", {}, "tokens"),
    ]:
        assert (await post(worker, path, request, 400))["error"]["param"] == param, request
