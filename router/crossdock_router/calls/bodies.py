"""Reads the few fields of an OpenAI request that routing needs, and edits others in place."""

import re
from collections.abc import Mapping
from typing import Any

import msgspec

from crossdock_backends.routes import PATHS
from crossdock_router import limits
from crossdock_router.errors import invalid

PROMPT_FIELDS = {
    "chat": "messages",
    "completions": "prompt",
    "embeddings": "input",
    "responses": "input",
}

_ROUTE_NEEDS = {route: frozenset({route}) for route in PATHS}
_BYTES_PER_TOKEN = 4
_TOKENS_PER_ATTACHMENT = 1000
_TOKEN_IDS = re.compile(rb"\[[\s\[]*\d")
_PROMPT_LIST = re.compile(rb'\[\s*["\[]')
_ATTACHMENT = re.compile(rb";base64,[^\"]*")


class Body(msgspec.Struct, gc=False):
    model: str | None = None
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None
    max_tokens: int | float | None = None
    max_completion_tokens: int | float | None = None
    max_output_tokens: int | float | None = None
    service_tier: str | None = None
    metadata: dict[str, Any] | None = None
    background: bool | None = None
    echo: bool | None = None
    logprobs: bool | int | None = None
    prompt_logprobs: int | None = None
    n: int | float | None = None
    messages: msgspec.Raw = msgspec.Raw()
    prompt: msgspec.Raw = msgspec.Raw()
    input: msgspec.Raw = msgspec.Raw()
    # These decide whether an answer can be resumed. Judging their values is left to the engine.
    tools: msgspec.Raw = msgspec.Raw()
    functions: msgspec.Raw = msgspec.Raw()
    response_format: msgspec.Raw = msgspec.Raw()
    stop: Any = None
    stop_token_ids: Any = None
    include_stop_str_in_output: Any = None
    skip_special_tokens: Any = None
    min_tokens: Any = None
    seed: Any = None
    suffix: Any = None
    best_of: Any = None
    use_beam_search: Any = None
    audio: Any = None
    kv_transfer_params: Any = None
    return_token_ids: Any = None
    truncate_prompt_tokens: Any = None
    thinking_token_budget: Any = None
    presence_penalty: Any = None
    frequency_penalty: Any = None
    repetition_penalty: Any = None
    repeat_penalty: Any = None
    dry_multiplier: Any = None
    mirostat: Any = None
    tool_choice: Any = None
    function_call: Any = None
    structured_outputs: Any = None
    grammar: Any = None
    json_schema: Any = None
    regex: Any = None
    ebnf: Any = None
    guided_json: Any = None
    guided_regex: Any = None
    guided_choice: Any = None
    guided_grammar: Any = None

    @property
    def token_limit(self) -> int | None:
        for limit in (self.max_completion_tokens, self.max_tokens, self.max_output_tokens):
            if limit is not None:
                # Some engines take -1 for no limit.
                return int(min(limit, 2**31 - 1)) if limit >= 0 else None
        return None

    @property
    def wants_logprobs(self) -> bool:
        return self.logprobs is not None and self.logprobs is not False

    @property
    def scoring(self) -> bool:
        return bool(self.echo) and self.wants_logprobs and self.token_limit in (0, 1)

    def prompt_json(self, route: str) -> bytes:
        return bytes(getattr(self, PROMPT_FIELDS[route]))

    @property
    def per_prompt(self) -> int:
        return int(min(self.n, 2**31)) if self.n is not None and self.n > 1 else 1

    def sequences(self, route: str, prompt: bytes) -> int:
        prompts = 1
        if route == "completions" and _PROMPT_LIST.match(prompt):
            prompts = len(_decode_list(prompt))
        return prompts if self.n is None else prompts * self.per_prompt

    def needs(self, route: str, prompt: bytes) -> frozenset[str]:
        """The features without which an engine might answer 200 and ignore a field."""
        needs = _ROUTE_NEEDS[route]
        if route != "chat" and _TOKEN_IDS.match(prompt):
            needs |= {"token_ids"}
        if self.wants_logprobs:
            needs |= {"logprobs", "prompt_logprobs"} if self.echo else {"logprobs"}
        if self.echo and route == "completions":
            needs |= {"echo"}
        if self.prompt_logprobs is not None:
            needs |= {"prompt_logprobs"}
        if self.n is not None and self.n > 1:
            needs |= {"n"}
        return needs


# Engines take "20" for 20, so the router must too.
_decode_body = msgspec.json.Decoder(Body, strict=False).decode
_decode_list = msgspec.json.Decoder(list[msgspec.Raw]).decode
_decode_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


def read_body(data: bytes) -> Body:
    try:
        return _decode_body(data)
    except RecursionError:
        raise invalid("The body's JSON is nested too deeply.") from None
    except msgspec.ValidationError as error:
        field = re.search(r"`\$\.(\w+)", str(error))
        raise invalid(f"The body is wrong: {error}.", field[1] if field else None) from None
    except ValueError as error:
        raise invalid(f"The body is not valid JSON: {error}.") from None


def edit_body(data: bytes, changes: Mapping[str, Any]) -> bytes:
    """Sets top-level fields, or removes those set to None. The others keep their bytes."""
    fields: dict[str, Any] = _decode_fields(data)
    for name, value in changes.items():
        if value is None:
            fields.pop(name, None)
        else:
            fields[name] = value
    return msgspec.json.encode(fields)


def estimate_tokens(prompt: bytes) -> int:
    """The router has no tokenizer. Engines report the true count when they answer."""
    if _TOKEN_IDS.match(prompt):
        return prompt.count(b",") + 1
    attachments = 0
    if len(prompt) > 4096 and b";base64," in prompt:
        prompt, attachments = _ATTACHMENT.subn(b"", prompt)
    return len(prompt) // _BYTES_PER_TOKEN + attachments * _TOKENS_PER_ATTACHMENT


def check_labels(labels: Mapping[str, Any], source: str) -> dict[str, str]:
    if len(labels) > limits.LABELS:
        raise invalid(f"{source} has {len(labels)} labels; the limit is {limits.LABELS}.", source)
    checked = {}
    for key, value in labels.items():
        text = value if isinstance(value, str) else msgspec.json.encode(value).decode()
        if len(key) > limits.LABEL_KEY_CHARS or len(text) > limits.LABEL_VALUE_CHARS:
            raise invalid(
                f"The label {key[:40]!r} in {source} is too long. A name may have "
                f"{limits.LABEL_KEY_CHARS} characters and a value {limits.LABEL_VALUE_CHARS}.",
                source,
            )
        checked[key] = text
    return checked
