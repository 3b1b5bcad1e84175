import pytest
from hypothesis import given
from hypothesis import strategies as st
from openai.types.chat.completion_create_params import CompletionCreateParamsNonStreaming
from pydantic import TypeAdapter

from crossdock_router.calls.responses.to_chat import to_chat
from crossdock_router.errors import RouterError

IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,AA", "detail": "auto"}
SHOWN = {"type": "image_url", "image_url": {"url": IMAGE["image_url"]}}


def call(name):
    return {"type": "function_call", "call_id": name, "name": "look", "arguments": "{}"}


def test_a_tool_loop_with_reasoning_images_and_a_schema():
    chat = to_chat(
        {
            "model": "m",
            "instructions": "Be brief.",
            "input": [
                {"role": "user", "content": [{"type": "input_text", "text": "See?"}, IMAGE]},
                {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Hm."}]},
                {"role": "assistant", "content": [{"type": "output_text", "text": "Looking."}]},
                call("a"),
                call("b"),
                {"type": "function_call_output", "call_id": "a", "output": [IMAGE]},
                {"type": "function_call_output", "call_id": "b", "output": "dark"},
            ],
            "tools": [{"type": "function", "name": name} for name in ("look", "leave")],
            "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"name": "look"}]},
            "text": {"format": {"type": "json_schema", "name": "n", "schema": {"type": "object"}}},
            "reasoning": {"effort": "low"},
            "max_output_tokens": 9,
            "store": True,
            "top_k": 3,
        }
    ).fields
    function = {"type": "function", "function": {"name": "look", "arguments": "{}"}}
    assert chat == {
        "model": "m",
        "messages": [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": [{"type": "text", "text": "See?"}, SHOWN]},
            {
                "role": "assistant",
                "content": "Looking.",
                "reasoning": "Hm.",
                "reasoning_content": "Hm.",
                "tool_calls": [{"id": "a"} | function, {"id": "b"} | function],
            },
            {"role": "tool", "tool_call_id": "a", "content": ""},
            {"role": "tool", "tool_call_id": "b", "content": "dark"},
            {"role": "user", "content": [SHOWN]},
        ],
        "tools": [{"type": "function", "function": {"name": "look"}}],
        "tool_choice": "auto",
        "response_format": {
            "type": "json_schema",
            "json_schema": {"name": "n", "schema": {"type": "object"}},
        },
        "reasoning_effort": "low",
        "max_tokens": 9,
        "top_k": 3,
    }
    adapter = TypeAdapter(CompletionCreateParamsNonStreaming)
    assert len(list(adapter.validate_python(chat)["messages"])) == 6


def test_namespaces_custom_tools_and_found_tools_become_functions():
    found = {"type": "function", "name": "wind"}
    chat = to_chat(
        {
            "instructions": "Be brief.",
            "input": [
                {"role": "developer", "content": "Be kind."},
                {"role": "user", "content": "Go."},
                {"type": "custom_tool_call", "call_id": "a", "name": "patch", "input": "+x"},
                {"type": "custom_tool_call_output", "call_id": "a", "output": "done"},
                {"type": "tool_search_call", "call_id": "b", "arguments": {"query": "wind"}},
                {"type": "tool_search_output", "call_id": "b", "tools": [found]},
            ],
            "tools": [
                {"type": "namespace", "name": "sea", "tools": [{"type": "function", "name": "go"}]},
                {"type": "custom", "name": "patch"},
                {"type": "tool_search", "execution": "client"},
                {"type": "web_search"},
            ],
        }
    )
    names = [tool["function"]["name"] for tool in chat.fields["tools"]]
    assert (names, [*chat.omitted_tools]) == (
        ["sea__go", "patch", "tool_search", "wind"],
        ["web_search"],
    )
    system, _, patch, *_ = chat.fields["messages"]
    assert system == {"role": "system", "content": "Be brief.\n\nBe kind."}
    assert patch["tool_calls"][0]["function"] == {"name": "patch", "arguments": '{"input":"+x"}'}


@pytest.mark.parametrize(
    ("fields", "place"),
    [
        ({"conversation": "c"}, "conversation"),
        ({"input": [{"type": "computer_call"}]}, "input[0]"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "input[0].content[0]"),
        ({"input": [{"type": "function_call", "name": "f"}]}, "input[0].arguments"),
        ({"input": [{"role": "robot", "content": "hi"}]}, "input[0].role"),
        ({"tool_choice": {"type": "mcp"}}, "tool_choice"),
        ({"input": []}, "input"),
    ],
)
def test_a_refusal_names_the_place(fields, place):
    with pytest.raises(RouterError) as caught:
        to_chat({"input": "hi"} | fields)
    assert (caught.value.status.http, caught.value.param) == (400, place)


_NAMES = "input tools tool_choice text format type role content output name reasoning summary"
_WORDS = "user assistant function function_call_output reasoning input_text allowed_tools"
_KEYS = st.sampled_from(_NAMES.split())
_VALUES = st.recursive(
    st.none() | st.integers() | st.sampled_from(_WORDS.split()),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(_KEYS, inner, max_size=4),
    max_leaves=10,
)


@given(st.dictionaries(_KEYS, _VALUES, max_size=3))
def test_any_shape_is_translated_or_gets_a_400(fields):
    try:
        outcome = bool(to_chat({"input": "hi"} | fields).fields["messages"])
    except RouterError as error:
        outcome = error.status.http == 400
    assert outcome
