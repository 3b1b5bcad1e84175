"""A coding agent's call of 350 KB, the median in real sessions: tools, and many turns of them."""

import inspect
import json
import pydoc
from typing import Any

from benchmarks.gateway.echo_engine import MODEL

SIZE = 350_000
_TOOLS = ("read", "write", "edit", "glob", "grep", "shell", "fetch", "plan", "test", "diff")
_RULES = "Read a file before you edit it. Keep each change small, and say what you ran.\n"
_THOUGHTS = (
    "The test fails in `render` — I will read the code around it first.",
    'It expects "Größe: 5 €", so the path C:\\temp is not the cause. ✅',
    "次に、この関数を呼び出している箇所を確認します。",
)


def _tool(name: str) -> dict[str, Any]:
    fields = {
        field: {"type": kind, "description": f"The {field} to {name}."}
        for field, kind in (("path", "string"), ("offset", "integer"), ("limit", "integer"))
    }
    parameters = {"type": "object", "properties": fields, "required": ["path"]}
    function = {"name": name, "description": _RULES * 15, "parameters": parameters}
    return {"type": "function", "function": function}


def _step(number: int, source: list[str]) -> list[dict[str, Any]]:
    start, count = number * 37 % (len(source) - 150), (10, 40, 150, 25)[number % 4]
    arguments = json.dumps({"path": "src/pydoc.py", "offset": start, "limit": count})
    call = {"id": f"call_{number:024}", "type": "function"}
    call["function"] = {"name": "read", "arguments": arguments}
    code = "".join(f"{line:6}\t{source[line]}" for line in range(start, start + count))
    return [
        {"role": "assistant", "content": _THOUGHTS[number % 3], "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": code},
    ]


def agent_body(agent: str, last_turn: str, tokens: int, stream: bool) -> bytes:
    """Calls of one `agent` share all but their last turn. Encoded as OpenAI's SDK does."""
    source = inspect.getsourcelines(pydoc)[0]
    messages = [
        {"role": "system", "content": f"You are {agent}.\n{_RULES * 100}"},
        {"role": "user", "content": "Make the failing test pass."},
        {"role": "user", "content": last_turn},
    ]
    body = {"messages": messages, "model": MODEL, "max_tokens": tokens, "stream": stream}
    body["tools"] = [_tool(name) for name in _TOOLS]
    size = len(_encode(body))
    while size < SIZE:
        messages[-1:-1] = step = _step(len(messages) // 2, source)
        size += len(_encode(step)) - 1
    return _encode(body)


def _encode(value: Any) -> bytes:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode()
