"""An answer as far as it has come. Its chunks add up to what a plain call would have given."""

from typing import Any

import msgspec

Json = dict[str, Any]

TEXT_FIELDS = ("reasoning", "reasoning_content", "content", "text")
_NESTED = (dict, list)
_SAID_ONCE = frozenset(
    {"role", "id", "type", "name", "index", "finish_reason", "stop_reason", "format"}
)


class Partial(msgspec.Struct, omit_defaults=True):
    """A line's is stored, so fields may be added but not renamed."""

    head: Json = {}
    """The first chunk's `id`, `model` and so on."""
    choices: dict[int, Json] = {}
    prompt_tokens: int | None = None
    """Of the caller's prompt, where an engine has said."""
    tokens: int = 0
    reasoning_tokens: int = 0
    ids: bytes = b""
    """The prompt's and the answer's token ids with commas between, or none if any is unknown."""
    ids_from: str = ""
    """The dialect whose tokenizer they are of."""
    ends_merged: bool = False
    """Its last chunk had several tokens, so its ids may end inside a character."""
    repeated: str = ""
    """Text that it has, but that the engine will write again."""
    cannot_resume: bool = False
    """It has more than text, such as a tool call, or its pool does not resume."""
    pools: list[str] = []
    resumes: int = 0
    url: str | None = None
    """The endpoint that wrote last, and probably has it cached."""

    def text(self, field: str) -> str:
        choice = self.choices.get(0, {})
        return choice.get("delta", choice).get(field) or ""

    @property
    def has_reasoning(self) -> bool:
        return bool(self.text("reasoning") or self.text("reasoning_content"))

    @property
    def is_finished(self) -> bool:
        return bool(self.choices.get(0, {}).get("finish_reason"))

    def add(self, choice: Json) -> None:
        _merge(self.choices.setdefault(choice.get("index") or 0, {}), choice)

    def add_text(self, field: str, text: str) -> None:
        """To a field that the first choice has."""
        choice = self.choices[0]
        choice.get("delta", choice)[field] += text

    def as_answer(self, route: str, usage: Json | None) -> Json:
        choices = []
        for index, streamed in sorted(self.choices.items()):
            choice: Json = {"index": index, "logprobs": None} | streamed
            if route == "chat":
                message: Json = {"role": "assistant", "content": ""} | (
                    choice.pop("delta", None) or {}
                )
                for call in message.get("tool_calls") or ():
                    call.pop("index", None)
                if not message["content"]:
                    has_other = any(message[key] for key in message.keys() - {"role"})
                    message["content"] = None if has_other else ""
                choice["message"] = message
            choices.append(choice)
        kind = "chat.completion" if route == "chat" else "text_completion"
        return (
            self.head | {"object": kind, "choices": choices} | ({"usage": usage} if usage else {})
        )


def _merge(whole: Json, piece: Json) -> None:
    for key, value in piece.items():
        if value is None:
            whole.setdefault(key)
            continue
        before = whole.get(key)
        if before is None and not isinstance(value, _NESTED):
            whole[key] = value
        elif key == "tool_calls" and isinstance(value, list):
            whole[key] = calls = before or []
            for call in value:
                _merge(_call_for(calls, call), call)
        elif isinstance(value, dict):
            whole[key] = before if isinstance(before, dict) else {}
            _merge(whole[key], value)
        elif isinstance(value, list) and not isinstance(before, list):
            whole[key] = list(value)
        elif key in _SAID_ONCE or type(before) is not type(value):
            whole[key] = before if before and key in _SAID_ONCE else value
        elif isinstance(value, str | list):
            whole[key] += value
        else:
            whole[key] = value


def _call_for(calls: list[Json], piece: Json) -> Json:
    """Some APIs give no index, or always 0. A new id then starts a new call."""
    for call in reversed(calls):
        same_id = not piece.get("id") or piece["id"] == call.get("id")
        if same_id and piece.get("index") in (None, call.get("index")):
            return call
    calls.append({})
    return calls[-1]
