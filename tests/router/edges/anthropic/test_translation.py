import json

import pytest
from anthropic.types import Message, RawMessageStreamEvent
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types.chat import ChatCompletionMessageParam
from pydantic import TypeAdapter

from crossdock_backends.events import EventReader
from crossdock_backends.usage import Tokens
from crossdock_router.edges.anthropic.answer import Answer
from crossdock_router.edges.anthropic.request import chat_body
from crossdock_router.edges.anthropic.shapes import read_request
from crossdock_router.errors import RouterError
from support.engine import event as server_sent

TOOL = {"name": "tide", "description": "Its height.", "input_schema": {"type": "object"}}
PICTURE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA=="}}
USE = {"type": "tool_use", "id": "t1", "name": "tide", "input": {"port": "Cork"}}
EVENT = TypeAdapter(RawMessageStreamEvent)


def text(words, **more):
    return {"type": "text", "text": words} | more


def user(*blocks):
    return {"role": "user", "content": list(blocks)}


def result(content, **more):
    return {"type": "tool_result", "tool_use_id": "t1", "content": content} | more


def translated(**fields):
    body = {"model": "m", "max_tokens": 9, "messages": [user(text("hi"))]} | fields
    return json.loads(chat_body(read_request(json.dumps(body).encode())))


CONVERSATION = {
    "system": [
        text("x-anthropic-billing-header: cch=1f"),
        text("Be brief."),
        text("Be kind.", cache_control={"type": "ephemeral"}),
    ],
    "messages": [
        {"role": "user", "content": "Tide?"},
        user({"type": "document", "title": "Log", "source": {"type": "text", "data": "Calm."}}),
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "Hm.", "signature": ""},
                {"type": "redacted_thinking", "data": "x"},
                USE,
            ],
        },
        user(result([text("No gauge."), PICTURE], is_error=True), text("See?")),
    ],
    "tools": [TOOL],
    "tool_choice": {"type": "tool", "name": "tide"},
}


def test_a_conversation_becomes_chat_messages():
    messages = translated(**CONVERSATION)["messages"]
    function = {"name": "tide", "arguments": '{"port":"Cork"}'}
    picture = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}
    assert messages == [
        {"role": "system", "content": "Be brief.\n\nBe kind."},
        {"role": "user", "content": "Tide?\n\nLog\n\nCalm."},
        {
            "role": "assistant",
            "content": "",
            "reasoning": "Hm.",
            "reasoning_content": "Hm.",
            "tool_calls": [{"id": "t1", "type": "function", "function": function}],
        },
        {"role": "tool", "tool_call_id": "t1", "content": "Error: No gauge."},
        {"role": "user", "content": [picture, text("See?")]},
    ]
    TypeAdapter(list[ChatCompletionMessageParam]).validate_python(messages)


def test_system_turns_in_the_middle_leave_one_system_message_at_the_start():
    later = {"role": "system", "content": "Mind the tide."}
    turns = [user(text("a")), {"role": "assistant", "content": "b"}, user(text("c")), later]
    messages = translated(system="Be brief.", messages=turns)["messages"]
    assert [message["role"] for message in messages] == ["system", "user", "assistant", "user"]
    assert "Mind the tide." in json.dumps(messages)


def test_a_deferred_tool_is_offered_once_a_search_has_found_it():
    def offered(*turns):
        tools = [TOOL, TOOL | {"name": "wind", "defer_loading": True}]
        body = translated(tools=tools, messages=[user(text("hi")), *turns])
        return [tool["function"]["name"] for tool in body["tools"]]

    found = result([{"type": "tool_reference", "tool_name": "wind"}])
    assert offered() == ["tide"]
    assert offered({"role": "assistant", "content": [USE]}, user(found)) == ["tide", "wind"]


FORMAT = {"type": "json_schema", "schema": {"type": "object"}}
SCHEMA = {"name": "output", "schema": {"type": "object"}, "strict": True}
FUNCTION = {"name": "tide", "description": "Its height.", "parameters": {"type": "object"}}
TOOLS = {"tools": [{"type": "function", "function": FUNCTION}]}


@pytest.mark.parametrize(
    ("asked", "sent"),
    [
        ({"cache_control": {}, "tools": [], "tool_choice": {"type": "auto"}}, {}),
        ({"temperature": 0, "top_k": 3}, {"temperature": 0, "top_k": 3}),
        ({"stop_sequences": ["x"], "metadata": {"user_id": "u"}}, {"stop": ["x"], "user": "u"}),
        ({"thinking": {"type": "disabled"}}, {"reasoning_effort": "none"}),
        ({"thinking": {"type": "enabled", "budget_tokens": 4096}}, {"reasoning_effort": "medium"}),
        ({"output_config": {"effort": "max"}}, {"reasoning_effort": "high"}),
        (
            {"output_config": {"format": FORMAT}},
            {"response_format": {"type": "json_schema", "json_schema": SCHEMA}},
        ),
        (
            {"tools": [TOOL], "tool_choice": {"type": "any", "disable_parallel_tool_use": True}},
            TOOLS | {"tool_choice": "required", "parallel_tool_calls": False},
        ),
        (
            {"tools": [TOOL], "tool_choice": {"type": "tool", "name": "tide"}},
            TOOLS | {"tool_choice": {"type": "function", "function": {"name": "tide"}}},
        ),
        (
            {"messages": [user(text("hi")), {"role": "assistant", "content": "Well,"}]},
            {"continue_final_message": True, "add_generation_prompt": False},
        ),
    ],
)
def test_options(asked, sent):
    body = translated(**asked)
    del body["messages"]
    assert body == {"model": "m", "max_tokens": 9} | sent


PDF = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf"}}
FILE = {"type": "image", "source": {"type": "file", "file_id": "f"}}
SEARCH = {"type": "web_search_20250305", "name": "web"}
SEARCHED = {"type": "web_search_tool_result", "content": {"error_code": "unavailable"}}


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"tools": [TOOL, {"type": "bash_20250124"}]}, r"tools\[1\].*bash_20250124"),
        ({"tools": [SEARCH], "tool_choice": {"type": "tool", "name": "web"}}, "hosted tool"),
        ({"messages": [user(text("a"), PDF)]}, r"messages\[0\].content\[1\].source: a PDF"),
        ({"messages": [user(result([FILE]))]}, r"content\[0\].content\[0\].source: a file id"),
        ({"messages": [{"role": "assistant", "content": [SEARCHED]}]}, "web_search_tool_result"),
        ({"mcp_servers": [{"name": "x"}]}, "mcp_servers"),
        ({"messages": []}, "messages"),
        ({"messages": [user({"type": "text"})]}, r"content\[0\].text is required"),
        ({"tools": [TOOL], "tool_choice": {"type": "tool", "name": "x"}}, "tool_choice.name"),
    ],
)
def test_refusals_name_the_thing_and_its_place(asked, message):
    with pytest.raises(RouterError, match=message) as caught:
        translated(**asked)
    assert caught.value.status.http == 400


def places(value):
    for key in range(len(value)) if isinstance(value, list) else list(value):
        yield value, key
        if isinstance(value[key], list | dict):
            yield from places(value[key])


def test_a_wrong_value_anywhere_is_a_400_at_worst():
    body, refused = json.loads(json.dumps(CONVERSATION)), set()
    for holder, key in list(places(body)):
        right = holder[key]
        for holder[key] in (None, 1, True, "", "x", [], [1], [{}], {}, {"type": "x"}):
            try:
                translated(**body)
            except RouterError as error:
                refused.add(error.kind)
        holder[key] = right
    assert refused == {"invalid_request"}


def chunk(finish=None, **delta):
    return server_sent({"choices": [{"delta": delta, "finish_reason": finish}]})


def call(index, arguments, name=None):
    return chunk(tool_calls=[{"index": index, "function": {"name": name, "arguments": arguments}}])


@settings(max_examples=30)
@given(st.permutations([0, 0, 0, 1, 1, 1]))
def test_calls_written_by_turns_stream_as_one_block_after_another(turns):
    pieces = [iter(['{"a"', ":", "1}"]), iter(['{"b"', ":", "2}"])]
    chunks = [chunk(reasoning="Hm."), chunk(content="So"), call(0, "", "f"), call(1, "", "g")]
    chunks += [*(call(n, next(pieces[n])) for n in turns), chunk("stop")]
    answer, reader, events = Answer("msg_1", "m", [], "text", None), EventReader(), []
    for each in chunks:
        answer.feed(reader.read_stream(each))
        events += answer.events()
    events = [EVENT.validate_python(e) for e in events + answer.events(final=Tokens())]
    texts, current = [], None
    for event in events[1:-2]:
        if event.type == "content_block_start":
            assert (current, event.index) == (None, len(texts))
            current = event.index
            texts.append("")
            continue
        assert event.index == current
        if event.type == "content_block_stop":
            current = None
        elif event.delta.type != "signature_delta":
            texts[-1] += "".join(event.delta.model_dump(exclude={"type"}).values())
    assert (texts, current) == (["Hm.", "So", '{"a":1}', '{"b":2}'], None)
    assert events[-2].delta.stop_reason == "tool_use"


def test_broken_arguments_are_shown_and_not_dropped():
    answer, reader = Answer("msg_1", "m", [], "none", None), EventReader()
    for each in (call(0, "", "f"), call(1, '{"a', "g"), chunk("length")):
        answer.feed(reader.read_stream(each))
    message = Message.model_validate(answer.message(Tokens()))
    assert [block.input for block in message.content] == [{}, {"INVALID_JSON": '{"a'}]
    assert len({block.id for block in message.content}) == 2
    assert message.stop_reason == "max_tokens"
