"""Going on from a partial answer. The tiny model writes random bytes, so many give no text."""

import pytest

from backends.worker.serving import events

QUESTION = [{"role": "user", "content": "Which quay?"}]
ASKS = {"chat/completions": {"messages": QUESTION}, "completions": {"prompt": "Which quay?"}}
routes = pytest.mark.parametrize("route", ASKS)


async def ask(worker, route, **fields):
    """The chunks, or else the whole answer as the only one."""
    usual = {"model": "tiny", "temperature": 0, "max_tokens": 12, "return_token_ids": True}
    async with worker.http.post(f"/v1/{route}", json=usual | ASKS[route] | fields) as reply:
        assert reply.status == 200, await reply.text()
        return (await events(reply))[:-1] if fields.get("stream") else [await reply.json()]


def text_of(parts):
    choices = [part["choices"][0] for part in parts]
    return "".join(
        c["text"] if "text" in c else c.get("delta", c.get("message"))["content"] for c in choices
    )


def ids_of(parts):
    return [ids for part in parts if (ids := part["choices"][0].get("token_ids"))]


def prompt_of(route, part):
    return (part["choices"][0] if route == "completions" else part).get("prompt_token_ids")


@routes
@pytest.mark.parametrize(("interval", "sizes"), [(1, [1] * 12), (4, [1, 4, 4, 3])])
async def test_a_stream_has_the_prompts_ids_once_and_every_tokens(worker, route, interval, sizes):
    whole = await ask(worker, route)
    chunks = await ask(worker, route, stream=True, stream_interval=interval)
    prompt = prompt_of(route, whole[0])
    assert len(prompt) == whole[0]["usage"]["prompt_tokens"]
    assert [prompt_of(route, chunk) for chunk in chunks] == [prompt] + [None] * (len(chunks) - 1)
    assert list(map(len, ids_of(chunks))) == sizes
    assert [[token for ids in ids_of(chunks) for token in ids]] == ids_of(whole)
    assert text_of(chunks) == text_of(whole)


@routes
async def test_an_answer_goes_on_from_its_ids_after_any_token(worker, route):
    chunks = await ask(worker, route, stream=True)
    whole, ids = text_of(chunks), prompt_of(route, chunks[0])
    for cut, chunk in enumerate(chunks[:-1], 1):
        ids = ids + chunk["choices"][0].get("token_ids", [])
        given = {"kv_transfer_params": {"prompt_token_ids": ids}}
        fields = {"prompt": ids} if route == "completions" else given
        rest = await ask(worker, route, **fields, max_tokens=len(chunks) - cut)
        assert text_of(chunks[:cut]) + text_of(rest) == whole


@pytest.mark.parametrize(("echo", "text"), [(False, "é"), (True, "café")])
async def test_a_prompt_that_ends_inside_a_character_gives_it_whole(worker, llama, echo, text):
    *prompt, last = llama.tokenizer.encode("café")
    fields = {"prompt": prompt, "logit_bias": {last: 100}, "max_tokens": 1, "echo": echo}
    assert text_of(await ask(worker, "completions", **fields)) == text


async def test_a_last_message_goes_on_with_its_white_space(worker, llama):
    messages = [*QUESTION, {"role": "assistant", "content": "The \n"}]
    fields = {"continue_final_message": True, "add_generation_prompt": False}
    (reply,) = await ask(worker, "chat/completions", messages=messages, **fields)
    prompt = llama.tokenizer.decode(reply["prompt_token_ids"])
    assert prompt == "user: Which quay?\nassistant: The \n"


async def test_text_keeps_up_with_ids_when_the_stop_string_is_kept(worker, llama):
    fields = {"stop": "aaa", "logit_bias": {llama.tokenizer.encode("a")[0]: 100}, "stream": True}
    chunks = await ask(worker, "completions", **fields, include_stop_str_in_output=True)
    assert [text_of([chunk]) for chunk in chunks] == ["a"] * 3
    assert chunks[-1]["choices"][0]["finish_reason"] == "stop"
