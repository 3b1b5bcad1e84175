"""Arranges the turns of a translated conversation so that strict chat templates accept them."""

from typing import Any

Json = dict[str, Any]


def for_templates(messages: list[Json]) -> list[Json]:
    """Returns the turns with one system message at most, and no two user turns in a row.

    A system message in mid-conversation stays in its place, inside the user's or tool's turn before
    it. Moving it to the front would change the cached prefix, and a user turn of its own would
    make many templates drop the reasoning before it.
    """
    turns: list[Json] = []
    pieces: list[list[str | list[Json]]] = []  # the contents of each turn, which are joined once
    for message in messages:
        role, content = message["role"], message["content"]
        before = turns[-1]["role"] if turns else None
        if role == "system" and before not in (None, "system"):
            note = content if isinstance(content, list) else f"<system>\n{content}\n</system>"
            role = "tool" if before == "tool" and isinstance(note, str) else "user"
            message, content = {"role": role}, note
        if role == before and (role in ("system", "user") or len(message) == 1):
            pieces[-1].append(content)
        else:
            turns.append(message)
            pieces.append([content])
    return [turn | {"content": _joined(each)} for turn, each in zip(turns, pieces, strict=True)]


def with_reasoning(text: str) -> Json:
    """vLLM reads the first name, and SGLang and llama.cpp the second."""
    return {"reasoning": text, "reasoning_content": text}


def _joined(contents: list[str | list[Json]]) -> str | list[Json]:
    parts = [
        part
        for content in contents
        for part in ([{"type": "text", "text": content}] if isinstance(content, str) else content)
    ]
    # Every engine takes a string, and only some take a list of parts.
    if all(part["type"] == "text" for part in parts):
        return "\n\n".join(part["text"] for part in parts)
    return parts
