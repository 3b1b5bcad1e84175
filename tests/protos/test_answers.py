"""A table of results drops nothing that the engine said."""

import io
import json
from pathlib import Path

import pytest

from crossdock._tables.results import result_reader
from crossdock.v1.jobs_pb2 import TableHeader

CALLS = [{"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}]


def chat(*messages, reasons=("stop", "stop")):
    pairs = zip(messages, reasons, strict=False)
    return {
        "choices": [{"message": m | {"role": "assistant"}, "finish_reason": r} for m, r in pairs]
    }


def response(*items):
    return {"output": [{"type": kind, "content": [part]} for kind, part in items]}


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (chat({"content": None, "refusal": "No."}), {"refusal": "No.", "error": "refusal: No."}),
        (response(("message", {"refusal": "No."})), {"refusal": "No.", "error": "refusal: No."}),
        (chat({"content": "4", "reasoning_content": "Add."}), {"answer": "4", "reasoning": "Add."}),
        (
            response(("reasoning", {"text": "Add."}), ("message", {"text": "4"})),
            {"answer": "4", "reasoning": "Add."},
        ),
        (
            chat({"content": "I will look.", "tool_calls": CALLS}),
            {"answer": json.dumps(CALLS, separators=",:"), "commentary": "I will look."},
        ),
        (
            chat({"content": "a"}, {"refusal": "No."}, reasons=("length", "stop")),
            {
                "answer": '["a",null]',
                "refusal": '[null,"No."]',
                "finish_reason": '["length","stop"]',
            },
        ),
        ({"choices": [{"text": "a", "logprobs": {"tokens": []}}]}, {"logprobs": '{"tokens":[]}'}),
        (chat({"content": '"quoted"', "refusal": None}), {"answer": '"quoted"', "error": None}),
    ],
)
def test_each_part_of_an_answer_has_a_column(body, expected):
    results = [
        {"id": f"{number:08x}", "custom_id": "a", "error": None, "crossdock": {}}
        | {"response": {"status_code": 200, "body": each}}
        for number, each in enumerate([chat({"content": "plain"}), body])
    ]
    lines = io.StringIO("".join(f"{json.dumps(result)}\n" for result in results))
    table = result_reader(TableHeader(routes=["chat"]), Path("/dev/null"), lines, False).read_all()
    assert table.select(expected).to_pylist()[1] == expected
    assert set(table.column_names[7:]) <= set(expected)
