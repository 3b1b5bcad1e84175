"""An engine's answer, or any other value, as the text of one cell."""

from typing import Any

import msgspec


def as_text(value: Any) -> str | None:
    if value is None or isinstance(value, str):
        return value
    return msgspec.json.encode(value).decode().removeprefix('"').removesuffix('"')


def answer_of(body: dict[str, Any]) -> tuple[str | None, str | None]:
    """The text and the finish reason. Tool calls, several choices and scores come as JSON."""
    if choices := body.get("choices"):
        messages = [choice.get("message") or {"content": choice.get("text")} for choice in choices]
        answers = [message.get("tool_calls") or message.get("content") for message in messages]
        return as_text(answers if len(answers) > 1 else answers[0]), choices[0].get("finish_reason")
    if "output" not in body:
        return as_text(body.get("results")), None
    calls = [item for item in body["output"] if item.get("type") == "function_call"]
    parts = (
        p for i in body["output"] if i.get("type") == "message" for p in i.get("content") or ()
    )
    reason = "length" if body.get("status") == "incomplete" else "tool_calls" if calls else "stop"
    return as_text(calls or "".join(part.get("text") or "" for part in parts)), reason
