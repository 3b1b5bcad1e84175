"""Requests to an engine's /tokenize, and the ids in its answers."""

from collections.abc import Mapping
from typing import Any

import msgspec

from crossdock_backends.token_api import compact_ids
from crossdock_router.calls.bodies import edited_fields
from crossdock_router.fleet.endpoint import Endpoint

_PROMPT_FIELDS = (
    *("model", "prompt", "add_special_tokens"),
    *("messages", "tools", "documents", "chat_template", "chat_template_kwargs"),
    *("add_generation_prompt", "continue_final_message", "reasoning_effort"),
)


class _Tokenized(msgspec.Struct):
    tokens: msgspec.Raw


def prompt_fields(body: bytes, edits: Mapping[str, Any] = {}) -> dict[str, Any]:
    """Returns the fields of a request that /tokenize needs to make the same prompt."""
    fields = edited_fields(body, edits)
    return {name: fields[name] for name in _PROMPT_FIELDS if name in fields}


def text_fields(endpoint: Endpoint, model: str, text: str) -> dict[str, Any]:
    """Returns the request that tokenizes a bare text."""
    model = endpoint.names.get(model, model)
    return {"model": model, endpoint.dialect.tokenize_field: text, "add_special_tokens": False}


def ids_in(answer: bytes) -> bytes:
    """Returns the ids with commas between them. A long list is too slow to decode."""
    return compact_ids(bytes(msgspec.json.decode(answer, type=_Tokenized).tokens)[1:-1])
