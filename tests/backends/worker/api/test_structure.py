"""A model with random weights writes nonsense, so the form of these answers is the grammar's."""

import json

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from backends.worker.serving import served
from crossdock_backends.worker.tool_calls import CallReader, spell_out

SCHEMA = {
    "type": "object",
    "properties": {"z": {"enum": ["a", "é"]}, "a": {"type": "boolean"}},
    "required": ["z", "a"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": "f", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "g"}},
]
ASKED = {"model": "tiny", "messages": [{"role": "user", "content": "hi"}], "max_tokens": 150}


@pytest.fixture(scope="module", params=["torch", "jax"])
def model(request, load):
    return load(request.param, "long", max_batch=8, step_tokens=256)


@pytest.fixture
async def chat(model):
    async with served(model) as serving:
        yield serving.sdk.chat.completions


async def test_every_choice_follows_the_schema_in_its_order(chat):
    shape = {"type": "json_schema", "json_schema": {"name": "s", "schema": SCHEMA}}
    reply = await chat.create(**ASKED, response_format=shape, n=6, seed=1)
    for choice in reply.choices:
        assert choice.finish_reason == "stop"
        jsonschema.validate(answer := json.loads(choice.message.content), SCHEMA)
        assert list(answer) == ["z", "a"]
    cut = await chat.create(**ASKED | {"max_tokens": 1}, response_format={"type": "json_object"})
    assert (cut.choices[0].message.content, cut.choices[0].finish_reason) == ("{", "length")


@pytest.mark.parametrize(
    ("choice", "names"),
    [
        ("required", {"f", "g"}),
        ({"type": "function", "function": {"name": "f"}}, {"f"}),
        (
            {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS[1:]}},
            {"g"},
        ),
    ],
)
async def test_a_forced_call_is_the_same_whole_and_streamed(chat, choice, names):
    asked = ASKED | {"tools": TOOLS, "tool_choice": choice, "parallel_tool_calls": False, "seed": 3}
    whole = (await chat.create(**asked)).choices[0]
    (call,) = whole.message.tool_calls
    assert (whole.finish_reason, whole.message.content) == ("tool_calls", None)
    assert call.function.name in names
    jsonschema.validate(
        json.loads(call.function.arguments), SCHEMA if call.function.name == "f" else {"const": {}}
    )
    chunks = [chunk.choices[0] async for chunk in await chat.create(**asked, stream=True)]
    pieces = [piece.function for chunk in chunks for piece in chunk.delta.tool_calls or ()]
    assert (pieces[0].name, chunks[-1].finish_reason) == (call.function.name, "tool_calls")
    assert "".join(piece.arguments for piece in pieces) == call.function.arguments

    result = {"role": "tool", "tool_call_id": call.id, "content": "done"}
    messages = [*ASKED["messages"], whole.message.model_dump(), result]
    after = await chat.create(
        **asked | {"messages": messages, "tool_choice": "none", "max_tokens": 3}
    )
    assert after.choices[0].message.tool_calls is None


@pytest.mark.parametrize(
    ("text", "fits"),
    [
        ("Hello <tool", True),
        ('So: <tool_call>\n{"name": "g", "arguments": {}}\n</tool_call>\n<tool_call>', True),
        ('<tool_call>\n{"name": "h"', False),
        ("<tool_call> hello", False),
    ],
)
def test_a_model_that_may_choose_writes_text_or_sound_calls(model, text, fits):
    matcher = model.grammars.matcher(None, {"g": {"type": "object"}}, must_call=False, several=True)
    assert (
        matcher._matcher.consume_tokens(model.tokenizer.encode(text, add_special_tokens=False))
        == fits
    )


@given(
    st.lists(st.text('a}{"\\<\n') | st.just("</tool_call><tool_call>"), max_size=3),
    st.integers(1, 9),
)
def test_calls_are_read_back_however_the_text_is_cut(values, size):
    calls = [{"function": {"name": "f", "arguments": {"k": {"k": value}}}} for value in values]
    (turn,) = spell_out([{"role": "assistant", "content": "a <tool", "tool_calls": calls}], [])
    text, reader, content, arguments = turn["content"], CallReader(only_at_start=False), "", {}
    for at in range(0, len(text), size):
        more, pieces = reader.feed(text[at : at + size], last=at + size >= len(text))
        content += more
        for piece in pieces:
            arguments[piece.index] = arguments.get(piece.index, "") + piece.arguments
    assert content.strip() == "a <tool"
    assert [json.loads(each)["k"]["k"] for each in arguments.values()] == values


def test_a_json_answer_may_mention_the_marker():
    text = '{"a": "<tool_call>"}'
    assert CallReader(only_at_start=True).feed(text, last=True) == (text, [])
