import pytest

CHAT = {"model": "tiny", "messages": [{"role": "user", "content": "hi"}], "max_tokens": 1}
GIVEN_IDS = "kv_transfer_params.prompt_token_ids"
SCHEMA, UNKNOWN = "response_format.json_schema.schema", {"$ref": "#/nowhere"}
IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]


async def refusal(worker, path, **request):
    async with worker.http.post(path, **request) as reply:
        assert reply.status == 400
        return (await reply.json())["error"]


@pytest.mark.parametrize(
    ("change", "param"),
    [
        ({"tools": [{"type": "web_search"}]}, "tools[0].type"),
        (
            {"tools": [{"type": "function", "function": {"name": "f", "parameters": UNKNOWN}}]},
            "tools[0].function.parameters",
        ),
        ({"tool_choice": {"type": "function", "function": {"name": "f"}}}, "tool_choice"),
        ({"tool_choice": "required"}, "tool_choice"),
        *(
            ({"response_format": {"type": "json_schema", "json_schema": given}}, SCHEMA)
            for given in ({}, {"schema": UNKNOWN}, {"schema": {"not": {"type": "null"}}})
        ),
        ({"guided_regex": "a+"}, "guided_regex"),
        ({"echo": True}, "echo"),
        ({"temperature": -1}, "temperature"),
        ({"max_tokens": "many"}, "max_tokens"),
        ({"priority": 0.5}, "priority"),
        ({"n": 0}, "n"),
        ({"model": None}, "model"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"logit_bias": {"999": 1}}, "logit_bias"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "pilot", "content": "a"}]}, "messages[0].role"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        ({"messages": IMAGE}, "messages[0].content[0]"),
        ({"chat_template_kwargs": {"chat_template": "x"}}, "chat_template_kwargs.chat_template"),
        ({"stream_interval": 0}, "stream_interval"),
        ({"return_token_ids": [1]}, "return_token_ids"),
        ({"continue_final_message": True}, "continue_final_message"),
        ({"kv_transfer_params": {"do_remote_decode": True}}, "kv_transfer_params"),
        *(
            ({"kv_transfer_params": {"prompt_token_ids": ids}}, GIVEN_IDS)
            for ids in ([], [260], [-1], "a", [1] * 320)
        ),
    ],
)
async def test_a_refusal_names_the_parameter(worker, change, param):
    error = await refusal(worker, "/v1/chat/completions", json=CHAT | change)
    assert error["param"] == param
    assert param in error["message"]


@pytest.mark.parametrize("prompt", ["", [], [[]], [260], [-1], [2**70], [1, "a"], [1.5], {"a": 1}])
async def test_a_bad_prompt_is_refused(worker, prompt):
    error = await refusal(worker, "/v1/completions", json={"model": "tiny", "prompt": prompt})
    assert error["param"].startswith("prompt")


@pytest.mark.parametrize("body", [b"", b"{", b"[1]", b'{"model": "\xff"}', b'{"a": "\\ud800"}'])
async def test_a_body_that_is_no_json_object_is_refused(worker, body):
    assert "JSON" in (await refusal(worker, "/v1/completions", data=body))["message"]


@pytest.mark.parametrize(("length", "max_tokens"), [(321, 0), (320, 1), (20_000, 1)])
async def test_the_prompt_and_one_token_must_fit_the_context(worker, length, max_tokens):
    body = {"model": "tiny", "prompt": "x" * length, "max_tokens": max_tokens}
    error = await refusal(worker, "/v1/completions", json=body)
    assert error["code"] == "context_length_exceeded"
    assert f"320 tokens, but 'prompt' has {length}" in error["message"]


async def test_an_answer_ends_where_the_context_does(worker):
    body = {"model": "tiny", "prompt": "x" * 300, "max_tokens": 32_000, "ignore_eos": True}
    async with worker.http.post("/v1/completions", json=body) as reply:
        answer = await reply.json()
    assert answer["usage"]["total_tokens"] == 320
    assert answer["choices"][0]["finish_reason"] == "length"


async def test_harmless_fields_nulls_and_no_ops_are_accepted(worker):
    extras = {"user": "u", "metadata": {"a": "b"}, "store": False, "service_tier": "flex"}
    extras |= {"tools": [], "tool_choice": "none", "response_format": {"type": "text"}}
    extras |= {"frequency_penalty": 0, "stop": None, "audio": None, "top_k": 5.0, "priority": 100}
    async with worker.http.post("/v1/chat/completions", json=CHAT | extras) as reply:
        assert reply.status == 200
