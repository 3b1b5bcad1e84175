"""Each feature of the HTTP API over gRPC: the same body for the engine, and the same answer."""

import json

import pytest
from aiohttp import web

from crossdock import CrossdockError
from crossdock.v1 import inference_pb2 as pb
from support.engine import MODEL, Engine, answers, event, sends
from support.stack import collect, policy, pool
from support.writer import Writer

HI = [{"role": "user", "content": "hi there"}]
CALL = {"id": "c1", "name": "add", "arguments": "{}"}
JSON_CALL = {"id": "c1", "type": "function", "function": {"name": "add", "arguments": "{}"}}
TOOL = {"name": "add", "description": "Adds.", "parameters": {"type": "object"}, "strict": True}
JSON_TOOLS = [{"type": "function", "function": TOOL}]
SAMPLING = {"max_tokens": 1, "temperature": 0.5, "top_p": 0.9, "top_k": 3, "seed": 7, "stop": ["x"]}
SAMPLING |= {"frequency_penalty": 0.1, "presence_penalty": 0.2, "reasoning_effort": "low"}
OTHERS = {"response_format": {"type": "json_object"}, "logit_bias": {"5": 1}, "n": 2}
SCORING = {"prompt": "a b", "echo": True, "logprobs": 1, "prompt_logprobs": 0, "max_tokens": 1}
URL = "https://images.test/a"
PARTS = [
    ({"text": "b"}, "text", "b"),
    ({"image": {"url": URL, "detail": "low"}}, "image_url", {"url": URL, "detail": "low"}),
    (
        {"image": {"data": b"abc", "mime_type": "image/png"}},
        "image_url",
        {"url": "data:image/png;base64,YWJj"},
    ),
    (
        {"audio": {"data": b"abc", "mime_type": "audio/mpeg"}},
        "input_audio",
        {"data": "YWJj", "format": "mp3"},
    ),
    ({"audio": {"url": URL}}, "audio_url", {"url": URL}),
    ({"video": {"url": URL}}, "video_url", {"url": URL}),
    (
        {"file": {"data": b"abc", "mime_type": "text/csv", "filename": "a.csv"}},
        "file",
        {"file_data": "data:text/csv;base64,YWJj", "filename": "a.csv"},
    ),
]
JSON_PARTS = [{"type": "text", "text": "a"}, *({"type": kind, kind: v} for _, kind, v in PARTS)]
EARLIER = {"role": "assistant", "content": "", "reasoning": "Hm.", "refusal": "No.", "name": "al"}
RESULT = {"role": "tool", "content": "3", "tool_call_id": "c1"}

# The arguments of `generate`, and the HTTP body where it differs from them.
FEATURES = [
    ({"messages": HI, **SAMPLING}, None),
    ({"messages": HI, "n": 3, "return_token_ids": True}, None),
    ({"messages": HI, "logprobs": 2}, {"messages": HI, "logprobs": True, "top_logprobs": 2}),
    ({"messages": [{"role": "user", "content": JSON_PARTS}]}, None),
    (
        {"messages": [{"content": "a", "parts": [part for part, *_ in PARTS]}]},
        {"messages": [{"role": "user", "content": JSON_PARTS}]},
    ),
    (
        {"messages": [EARLIER | {"tool_calls": [CALL]}, RESULT]},
        {"messages": [EARLIER | {"tool_calls": [JSON_CALL], "reasoning_content": "Hm."}, RESULT]},
    ),
    (
        {"messages": HI, "tools": [TOOL], "tool_choice": "required"},
        {"messages": HI, "tools": JSON_TOOLS, "tool_choice": "required"},
    ),
    ({"options": {"messages": HI, **OTHERS}}, {"messages": HI, **OTHERS}),
    ({"messages": HI, "seed": 1, "options": {"seed": 1}}, {"messages": HI, "seed": 1}),
    ({"prompt": ["a b", "c"], "n": 2}, None),
    ({"prompt": [1, 2, 3]}, None),
    ({"prompt": [[1, 2], [3]]}, None),
    (SCORING, None),
]


def joined(replies):
    """Each choice's text and finish reason, by index."""
    found = {}
    for reply in replies:
        for choice in reply.choices if any(each.choices for each in replies) else [reply]:
            index = getattr(choice, "index", 0)
            text, reason = found.get(index, ("", ""))
            found[index] = text + choice.text, reason + choice.finish_reason
    return found


async def test_generate_sends_what_http_sends_and_gets_what_it_gets(stack, engine):
    front = await stack.router(policy(engine))
    for arguments, body in FEATURES:
        body = {"model": MODEL, "stream": False} | (body or arguments)
        path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
        answer = await (await front.post(body, path)).json()
        reply = await front.client.generate(model=MODEL, **arguments)
        over_http, over_grpc = engine.seen[-2:]
        assert (over_grpc.path, over_grpc.body) == (over_http.path, over_http.body)
        choices = {
            c["index"]: (c["text"] if "text" in c else c["message"]["content"], c["finish_reason"])
            for c in answer["choices"]
        }
        assert joined([reply]) == choices
        assert (reply.text, reply.finish_reason) == choices[0]
        assert reply.usage.completion_tokens == answer["usage"]["completion_tokens"]
        if not body.keys() & {"echo", "return_token_ids"}:  # The fake cannot stream these well.
            assert joined(await collect(front.client.stream_generate(**arguments))) == choices


@pytest.mark.parametrize("stream", [False, True])
async def test_each_choice_keeps_its_own_reasoning_calls_and_tokens(front, engine, stream):
    def choice(index):
        message = {"content": f"t{index}", "reasoning": f"r{index}", "tool_calls": [JSON_CALL]}
        scores = [{"token": "t", "logprob": -1.0 - index, "bytes": [116]}]
        return {"index": index, "delta" if stream else "message": message} | {
            "token_ids": [index, 9],
            "logprobs": {"content": scores},
            "finish_reason": "stop",
            "stop_reason": f"s{index}",
        }

    position = {"6": {"logprob": -2.0, "rank": 4, "decoded_token": "x"}}
    prompt = {"prompt_token_ids": [5, 6], "prompt_logprobs": [None, position], "vendors": 1}
    asked = {"n": 2, "return_token_ids": True, "prompt_logprobs": 0, "return_json": True}
    if stream:
        chunks = [event(prompt | {"choices": [choice(index)]}) for index in (1, 0)]
        engine.script = sends(*chunks, b"data: [DONE]\n\n")
        reply = pb.GenerateResponse()
        async for piece in front.client.stream_generate("hi", **asked):
            reply.MergeFrom(piece)
    else:
        engine.script = answers(200, prompt | {"choices": [choice(1), choice(0)]})
        reply = await front.client.generate("hi", **asked)
    assert [each.index for each in reply.choices] == [1, 0]
    for n, got in zip((1, 0, 0), [*reply.choices, reply], strict=True):
        assert (got.text, got.reasoning, got.stop_sequence) == (f"t{n}", f"r{n}", f"s{n}")
        assert (got.token_ids, got.prompt_token_ids) == ([n, 9], [5, 6])
        assert list(got.tool_calls) == [pb.ToolCall(**CALL)]
        assert [(each.logprob, each.token_bytes) for each in got.logprobs] == [(-1 - n, b"t")]
        first, second = (each.by_token_id for each in got.prompt_logprobs)
        assert (len(first), second[6]) == (0, pb.TokenLogprob(token="x", logprob=-2, rank=4))
    assert json.loads(reply.json[0])["vendors"] == 1


async def test_the_other_routes_match_http(stack):

    tokenized = []

    class Tokenizer(Engine):
        async def tokenizer(self, request):
            tokenized.append(await request.json())
            return web.json_response(
                {"tokens": [7, 8], "token_strs": ["a", "b"], "max_model_len": 9}
            )

    engine = await stack.engine(Tokenizer)
    front = await stack.router(policy(engine))
    client = front.client

    for arguments, body in (
        ({"prompt": "a b"}, {"prompt": "a b"}),
        ({"messages": HI, "tools": [TOOL]}, {"messages": HI, "tools": JSON_TOOLS}),
    ):
        answer = await (await front.post(body, "/tokenize")).json()
        reply = await client.tokenize(**arguments)
        assert tokenized[-1] == tokenized[-2]
        assert [reply.token_ids, reply.token_strs, reply.max_model_len] == [*answer.values()]

    body = {"input": [[1, 2], [3]], "dimensions": 2, "encoding_format": "float"}
    answer = await (await front.post(body, "/v1/embeddings")).json()
    reply = await client.embed(body["input"], options={"dimensions": 2})
    assert engine.seen[-1].body == engine.seen[-2].body
    assert [e.values for e in reply.embeddings] == [e["embedding"] for e in answer["data"]]

    listed = (await (await front.request("GET", "/v1/models")).json())["data"]
    models = [pb.Model(id=model["id"], pools=model["crossdock"]["pools"]) for model in listed]
    assert await client.list_models() == models != []

    result = {"index": 1, "relevance_score": 0.9, "document": {"text": "b"}}
    engine.script = answers(200, {"results": [result], "usage": {"total_tokens": 4}})
    await front.post({"query": "q", "documents": ["a", "b"], "top_n": 1}, "/v1/rerank")
    reply = await client.rerank("q", ["a", "b"], top_n=1)
    assert engine.seen[-1].body == engine.seen[-2].body
    assert list(reply.results) == [pb.RerankResult(index=1, relevance_score=0.9, document="b")]
    assert (reply.usage.prompt_tokens, reply.route.pool) == (4, "gpu")


async def test_resume_false_lets_a_cut_stream_fail(stack):
    writers = [await stack.engine(Writer, token=0.004, parses=False) for _ in range(2)]
    client = (await stack.router(policy(pool(*writers)))).client
    writers[0].cuts = writers[1].cuts = [5]
    assert (await collect(client.stream_generate("write 20")))[-1].route.resumes == 1
    writers[0].cuts = writers[1].cuts = [5]
    with pytest.raises(CrossdockError):
        await collect(client.stream_generate("write 20", resume=False))


async def test_a_field_that_cannot_take_effect_is_refused_by_name(front, engine):
    client, generate = front.client, front.client.generate

    def with_part(part):
        return generate([{"parts": [part]}])

    both = pb.GenerateRequest(prompt="a", options={"min_p": 0.1}, options_json="{}")
    for field, call in {
        "options.messages": generate("hi", options={"messages": HI}),
        "options.max_tokens": generate("hi", max_tokens=1, options={"max_tokens": 2}),
        "options.stream": generate("hi", options={"stream": True}),
        "options.min_p": client.call(client._inference.Generate, both),
        "options.encoding_format": client.embed("a", options={"encoding_format": "base64"}),
        "options.query": client.rerank("q", ["a"], options={"query": "r"}),
        "prompt": generate("hi", options={"prompt": "a"}),
        "prompts": generate(prompt=["a", [1]]),
        "tools": client.tokenize(prompt="a", tools=[TOOL]),
        "parts": with_part({}),
        "parts.image": with_part({"image": {"data": b"abc"}}),
        "parts.file.url": with_part({"file": {"url": URL}}),
        "parts.audio.detail": with_part({"audio": {"url": URL, "detail": "low"}}),
        "parts.json": with_part({"json": "[]"}),
    }.items():
        with pytest.raises(CrossdockError, match=f"`{field}`") as error:
            await call
        assert error.value.status.name == "INVALID_ARGUMENT"
    assert not engine.seen
