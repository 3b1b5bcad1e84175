import json

import pytest

from crossdock_backends.events import (
    EventReader,
    Finish,
    Logprob,
    Reasoning,
    Refusal,
    Text,
    ToolCall,
    ToolCallIndexes,
)
from crossdock_backends.streams import StreamJudge
from support.engine import event


def streamed(*choices):
    data = b"".join(event({"choices": [choice]}) for choice in choices)
    return list(EventReader().read_stream(data))


def whole(choice):
    return EventReader().read_whole(json.dumps({"choices": [choice]}).encode())


def calls(*pieces):
    return {"delta": {"tool_calls": list(pieces)}}


def piece(index=None, call_id=None, **function):
    return {"index": index, "id": call_id, "function": function}


@pytest.mark.parametrize(
    ("pieces", "numbers"),
    [
        ([(0, "a"), (0, None), (1, "b"), (0, None), (1, "")], [0, 0, 1, 0, 1]),
        ([(None, "a"), (None, None), (None, "b"), (None, None)], [0, 0, 1, 1]),
        ([(0, "a"), (0, None), (0, "b"), (0, None)], [0, 0, 1, 1]),
        ([(0, "a"), (0, "b"), (0, "a"), (0, None), (0, "b")], [0, 1, 0, 0, 1]),
        ([(0, "same"), (1, "same"), (0, "same")], [0, 1, 0]),
        ([(0, None), (0, "a"), (0, "a"), (0, "b")], [0, 0, 0, 1]),
        ([(7, "a"), (3, "b"), (7, None), (None, "b")], [0, 1, 0, 1]),
        ([(None, "a"), (None, "b"), (0, None), (1, None)], [0, 1, 0, 1]),
    ],
)
def test_tool_calls_are_numbered_in_the_order_in_which_they_begin(pieces, numbers):
    indexes = ToolCallIndexes()
    assert [indexes.index_of(*each) for each in pieces] == numbers


def test_a_call_and_those_after_it_wait_for_its_name():
    assert streamed(
        calls(piece(0, "a", name="", arguments="{")),
        calls(piece(1, "b", name="g")),
        calls(piece(0, name="f")),
        calls(piece(0, "a", name="f", arguments="}")),
    ) == [ToolCall(0, "{", "a", "f"), ToolCall(1, "", "b", "g"), ToolCall(0, "}")]


def test_a_call_that_never_gets_a_name_is_not_dropped():
    events = streamed(calls(piece(0, "a", arguments="{}")), {"finish_reason": "length"})
    assert events == [ToolCall(0, "{}", "a"), Finish("length")]


def test_calls_with_neither_index_nor_id_differ_by_name_or_position():
    f, g = piece(name="f", arguments="{}"), piece(name="g", arguments="{}")
    assert [(call.index, call.name) for call in streamed(calls(f, f), calls(g))] == [
        (0, "f"),
        (1, "f"),
        (2, "g"),
    ]


def test_the_check_of_a_stream_does_not_merge_such_calls():
    f, g = piece(name="f", arguments="{}"), piece(name="g", arguments="{}")
    sent = b"".join(event({"choices": [choice]}) for choice in (calls(f, f), calls(g)))
    read = EventReader().read_stream(StreamJudge(False).feed(sent))
    assert [(call.index, call.name) for call in read] == [(0, "f"), (1, "f"), (2, "g")]


def test_the_check_of_a_stream_gives_a_call_with_a_late_name_its_own_index():
    first, late = piece(0, "a", name="f", arguments="{}"), piece(0, "b", name="", arguments="{")
    sent = b"".join(event({"choices": [calls(each)]}) for each in (first, late))
    assert b'"index":1,"id":"b"' in StreamJudge(False).feed(sent)


def test_each_entry_of_a_whole_answer_is_a_call():
    same = piece(0, "a", name="f", arguments={})
    events = whole({"message": {"tool_calls": [same, same]}, "delta": {"content": ""}})
    assert events == [ToolCall(0, "{}", "a", "f"), ToolCall(1, "{}", "a", "f")]


def test_content_may_be_a_list_of_parts():
    parts = [
        {"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]},
        {"type": "text", "text": "Well,"},
        {"type": "refusal", "refusal": "no."},
    ]
    expected = [Reasoning("Hm."), Text("Well,"), Refusal("no.")]
    assert whole({"message": {"content": parts}}) == expected
    assert streamed({"delta": {"content": parts}}) == expected
    with pytest.raises(ValueError, match="image_url"):
        whole({"message": {"content": [{"type": "image_url"}]}})


def test_a_completion_has_its_logprobs_in_the_shape_of_chats():
    logprobs = {
        "tokens": ["a", "b"],
        "token_logprobs": [None, -1],
        "top_logprobs": [None, {"c": -2}],
    }
    scores = [Logprob("a", None, []), Logprob("b", -1, [Logprob("c", -2)])]
    assert whole({"text": "ab", "logprobs": logprobs}) == [Text("ab", scores)]


@pytest.mark.parametrize(
    ("fields", "stop"),
    [({"stop_reason": "END"}, "END"), ({"matched_stop": "END"}, "END"), ({"stop_reason": 2}, None)],
)
def test_a_finish_names_the_stop_string_but_not_a_stop_token(fields, stop):
    assert streamed({"finish_reason": "stop", **fields}) == [Finish("stop", stop)]


def test_comments_usage_and_the_end_marker_give_no_events():
    reader, usage = EventReader(), {"model": "m", "choices": [], "usage": {"prompt_tokens": 1}}
    assert list(reader.read_stream(b": ping\n\n" + event(usage) + b"data: [DONE]\n\n")) == []
    assert reader.model == "m"
