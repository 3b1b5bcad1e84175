"""Tool calls as text, in the form that Hermes and Qwen models are trained on."""

import json
import re
from dataclasses import dataclass
from typing import Any

OPEN, CLOSE = "<tool_call>", "</tool_call>"

_HEAD = re.compile(r'\s*\{"name": ("(?:[^"\\]|\\.)*"), "arguments": ')
_GUIDE = """You can call these functions:
<tools>
{tools}
</tools>

To call one, write its name and arguments like this:
{example}"""


def before_arguments(name: str) -> str:
    return f'{{"name": {json.dumps(name)}, "arguments": '


def spell_out(messages: list[dict[str, Any]], tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The messages as plain turns, for a chat template that does not write this form itself."""
    plain: list[dict[str, Any]] = []
    for before, message in zip([{}, *messages], messages, strict=False):
        if message["role"] != "tool":
            calls = (call["function"] for call in message.get("tool_calls", ()))
            texts = [message["content"], *(_call(c["name"], c["arguments"]) for c in calls)]
            turn = {name: value for name, value in message.items() if name != "tool_calls"}
            plain.append(turn | {"content": "\n".join(filter(None, texts))})
            continue
        result = f"<tool_response>\n{message['content']}\n</tool_response>"
        if before.get("role") == "tool":
            plain[-1]["content"] += f"\n{result}"
        else:
            plain.append({"role": "user", "content": result})
    if not tools:
        return plain
    listed = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
    guide = _GUIDE.format(tools=listed, example=_call("NAME", {"ARGUMENT": "VALUE"}))
    if plain[0]["role"] == "system":
        return [plain[0] | {"content": f"{plain[0]['content']}\n\n{guide}"}, *plain[1:]]
    return [{"role": "system", "content": guide}, *plain]


def _call(name: str, arguments: object) -> str:
    return f"{OPEN}\n{before_arguments(name)}{json.dumps(arguments, ensure_ascii=False)}}}\n{CLOSE}"


@dataclass
class CallPiece:
    """A streamed piece of one tool call."""

    index: int
    name: str | None  # Only in a call's first piece.
    arguments: str = ""


class CallReader:
    """A streaming parser that splits an answer into text and tool calls.

    It relies on a grammar to keep the answer well formed.
    """

    def __init__(self, *, only_at_start: bool) -> None:
        """With `only_at_start`, an answer that begins otherwise is all text, as a JSON one is."""
        self.calls = 0
        self._only_at_start = only_at_start
        self._unparsed = ""
        self._read = self._text
        self._depth, self._in_string, self._escaped = 0, False, False

    def feed(self, text: str, *, last: bool) -> tuple[str, list[CallPiece]]:
        self._unparsed += text
        self._content = ""
        self._pieces: list[CallPiece] = []
        while self._unparsed and self._read():
            pass
        if last and not self.calls and self._read == self._text:
            self._content += self._unparsed
        return self._content, self._pieces

    # Each state's method consumes what it can, and returns whether parsing can continue.

    def _text(self) -> bool:
        before, found, after = self._unparsed.partition(OPEN)
        if not found:
            held = max(n for n in range(len(OPEN)) if before.endswith(OPEN[:n]))
            before, after = before[: len(before) - held], before[len(before) - held :]
        if before and self._only_at_start and not self.calls:
            self._read = self._all_text
            return True
        self._content += "" if self.calls else before
        self._unparsed = after
        self._read = self._head if found else self._text
        return bool(found)

    def _all_text(self) -> bool:
        self._content, self._unparsed = self._content + self._unparsed, ""
        return False

    def _head(self) -> bool:
        if head := _HEAD.match(self._unparsed):
            self._pieces.append(CallPiece(self.calls, json.loads(head[1])))
            self.calls += 1
            self._unparsed, self._read = self._unparsed[head.end() :], self._arguments
        return head is not None

    def _arguments(self) -> bool:
        length = len(self._unparsed)
        for at, letter in enumerate(self._unparsed):
            if self._in_string:
                self._in_string = self._escaped or letter != '"'
                self._escaped = not self._escaped and letter == "\\"
            elif letter == "}" and not self._depth:
                length, self._read = at, self._text
                break
            else:
                self._in_string = letter == '"'
                self._depth += (letter == "{") - (letter == "}")
        if length and not (self._pieces and self._pieces[-1].index == self.calls - 1):
            self._pieces.append(CallPiece(self.calls - 1, None))
        if length:
            self._pieces[-1].arguments += self._unparsed[:length]
        self._unparsed = self._unparsed[length:]
        return True
