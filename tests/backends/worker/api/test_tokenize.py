import pytest

MESSAGES = [{"role": "user", "content": "Name a port."}]


async def post(worker, path, **body):
    async with worker.http.post(path, json=body) as reply:
        return reply.status, await reply.json()


async def test_messages_give_the_tokens_that_chat_reads(worker):
    ask = {"model": "tiny", "messages": MESSAGES, "chat_template_kwargs": {"mood": "calm"}}
    _, found = await post(worker, "/tokenize", **ask)
    _, chat = await post(worker, "/v1/chat/completions", **ask, max_tokens=1, return_token_ids=True)
    assert found["tokens"] == chat["prompt_token_ids"]
    assert found["count"] == chat["usage"]["prompt_tokens"]


async def test_a_prompt_is_counted_even_if_it_is_empty_or_does_not_fit(worker, llama):
    _, found = await post(worker, "/tokenize", prompt="ab" * 500, return_token_strs=True)
    assert (found["count"], found["max_model_len"]) == (1000, llama.max_model_len)
    assert found["token_strs"][:2] == ["a", "b"]
    assert (await post(worker, "/tokenize", prompt=""))[1]["tokens"] == []


@pytest.mark.parametrize(
    ("body", "status", "param"),
    [
        ({}, 400, "prompt"),
        ({"prompt": "a", "messages": MESSAGES}, 400, "prompt"),
        ({"prompt": "a", "model": "other"}, 404, "model"),
        ({"messages": MESSAGES, "tools": [{"type": "function"}]}, 400, "tools[0]"),
    ],
)
async def test_what_cannot_be_tokenized_is_refused(worker, body, status, param):
    got, answer = await post(worker, "/tokenize", **body)
    assert (got, answer["error"]["param"]) == (status, param)
