"""Reads the few fields of an OpenAI request that routing needs, and edits others in place."""

import contextlib
import hashlib
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from operator import attrgetter
from typing import Any, TypeVar

import msgspec
from msgspec.structs import astuple

from crossdock_backends.routes import ONLY_READ, PATHS
from crossdock_router import limits
from crossdock_router.calls.prompt_size import (
    BYTES_PER_TOKEN,
    TOKEN_IDS,
    count_parts,
    estimate_tokens,
)
from crossdock_router.errors import invalid

PROMPT_FIELDS = {
    "chat": "messages",
    "completions": "prompt",
    "embeddings": "input",
    "responses": "input",
    "rerank": "documents",
    "tokenize": "prompt",
}

TOO_DEEP = "The body's JSON is nested too deeply."

_Shape = TypeVar("_Shape")
_ROUTE_NEEDS = {route: frozenset({route}) for route in PATHS}
_PROMPT_LIST = re.compile(rb'\[\s*["\[]')
_FORMAT_TYPE = re.compile(rb'"type"\s*:\s*"(?:json_|structural_tag)')
_NOTHING = (b"", b"null", b"[]", b"{}")
# Fields that some engines ignore, each with the value that asks for nothing.
_SAMPLING = {
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "repetition_penalty": 1,
    "min_p": 0,
    "min_tokens": 0,
}


class Body(msgspec.Struct, frozen=True, gc=False):
    """The fields of a request's JSON that the router reads. The engine judges their values."""

    model: str | None = None
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None
    max_tokens: int | float | None = None
    max_completion_tokens: int | float | None = None
    max_output_tokens: int | float | None = None
    service_tier: str | None = None
    metadata: dict[str, Any] | None = None
    background: bool | None = None
    messages: msgspec.Raw = msgspec.Raw()
    prompt: msgspec.Raw = msgspec.Raw()
    input: msgspec.Raw = msgspec.Raw()
    instructions: msgspec.Raw = msgspec.Raw()
    query: msgspec.Raw = msgspec.Raw()
    documents: msgspec.Raw = msgspec.Raw()
    tools: msgspec.Raw = msgspec.Raw()
    functions: msgspec.Raw = msgspec.Raw()
    response_format: msgspec.Raw = msgspec.Raw()
    text: msgspec.Raw = msgspec.Raw()
    chat_template: msgspec.Raw = msgspec.Raw()
    chat_template_kwargs: msgspec.Raw = msgspec.Raw()
    cache_salt: Any = None
    temperature: Any = None
    stop: Any = None
    # Most requests have none of the fields from here on, which `is_ordinary` finds in one step.
    echo: bool | None = None
    logprobs: bool | int | None = None
    prompt_logprobs: int | None = None
    n: int | float | None = None
    min_p: Any = None
    logit_bias: Any = None
    bad_words: Any = None
    ignore_eos: Any = None
    include_stop_str_in_output: Any = None
    min_tokens: Any = None
    seed: Any = None
    suffix: Any = None
    best_of: Any = None
    use_beam_search: Any = None
    audio: Any = None
    priority: Any = None
    kv_transfer_params: Any = None
    ec_transfer_params: Any = None
    bootstrap_host: Any = None
    bootstrap_port: Any = None
    bootstrap_room: Any = None
    stream_interval: Any = None
    vllm_xargs: Any = None
    include_reasoning: Any = None
    return_token_ids: Any = None
    return_weight_versions: Any = None
    return_prompt_text: Any = None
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
    def is_ordinary(self) -> bool:
        return astuple(self)[_FIRST_RARE:] == _NO_RARE_FIELDS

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
        if self.messages and route in ("tokenize", "embeddings"):  # vLLM takes both as chat
            route = "chat"
        return bytes(getattr(self, PROMPT_FIELDS[route]))

    def check_lists(self, route: str) -> None:
        """Refuses a list that is too long, before any Python code loops over it."""
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        if isinstance(stops, list):
            check_count("stop", len(stops), limits.STOP_STRINGS)
            if any(isinstance(s, str) and len(s) > limits.STOP_STRING_CHARS for s in stops):
                message = f"A stop string may have {limits.STOP_STRING_CHARS:,} characters."
                raise invalid(message, "stop")
        if route == "responses":
            check_conversation("input", self.input, self.tools)

    def salt_for(self, tenant: str) -> str:
        """Returns the `cache_salt` to send. A caller's own salt only divides its tenant's cache."""
        return _tenants_salt(tenant) if self.cache_salt is None else _salt(tenant, self.cache_salt)

    def output_limit(self, route: str) -> int | None:
        return 0 if route in ONLY_READ else self.token_limit

    def prompt_tokens(self, route: str, prompt: bytes) -> int:
        """Estimates the tokens of the whole prompt, including tool definitions."""
        more = sum(map(len, _beside_the_prompt(self)))
        if route == "rerank":  # its documents are the prompt, and each is read after the query
            more += len(self.query) * len(_prompts_in(prompt)) - len(prompt)
        if self.suffix:
            more += len(str(self.suffix).encode())
        return estimate_tokens(prompt) + more // BYTES_PER_TOKEN

    def longest_prompt(self, route: str, prompt: bytes) -> int | None:
        """Estimates the longest of several prompts. Returns None if there is only one."""
        if route == "tokenize" or self.truncate_prompt_tokens:
            return 0
        if route in ("chat", "responses") or not (route == "rerank" or _PROMPT_LIST.match(prompt)):
            return None
        longest = max(_prompts_in(prompt), key=len, default=b"")
        return estimate_tokens(bytes(longest)) + len(self.query) // BYTES_PER_TOKEN

    @property
    def has_tools(self) -> bool:
        return bytes(self.tools) not in _NOTHING or bytes(self.functions) not in _NOTHING

    @property
    def has_grammar(self) -> bool:
        """Whether the request constrains its answer with an engine-specific field."""
        theirs = self.structured_outputs or self.grammar or self.json_schema or self.regex
        guided = self.guided_json or self.guided_regex or self.guided_choice or self.guided_grammar
        return bool(theirs or guided or self.ebnf)

    @property
    def per_prompt(self) -> int:
        return int(min(self.n, 2**31)) if self.n is not None and self.n > 1 else 1

    def sequences(self, route: str, prompt: bytes) -> int:
        prompts = 1
        if route == "completions" and _PROMPT_LIST.match(prompt):
            prompts = len(_decode_list(prompt))
        return prompts if self.n is None else prompts * self.per_prompt

    def vectors(self) -> int | None:
        """How many embeddings it asks for, where its input is text or token ids."""
        given = bytes(self.input)
        if _PROMPT_LIST.match(given):
            return len(_decode_list(given))
        return 1 if given.startswith(b'"') or TOKEN_IDS.match(given) else None

    def needs(self, route: str, prompt: bytes) -> frozenset[str]:
        """The features without which an engine might answer 200 and ignore a field."""
        needs = _ROUTE_NEEDS[route]
        if route in ONLY_READ:
            return needs | {"tokenize_chat"} if route == "tokenize" and self.messages else needs
        if route != "chat" and TOKEN_IDS.match(prompt):
            needs |= {"token_ids"}
        if (self.tools or self.functions) and self.has_tools:
            choice = self.tool_choice or self.function_call or "auto"
            if choice != "none":
                needs |= {"tools"}
            if choice != "auto":
                needs |= {"tool_choice"}
        if (shape := self.response_format or self.text) and _FORMAT_TYPE.search(memoryview(shape)):
            needs |= {"json_schema"}
        return needs if self.is_ordinary else needs | self._rare_needs(route)

    def _rare_needs(self, route: str) -> set[str]:
        needs = set()
        if self.wants_logprobs:
            needs |= {"logprobs", "prompt_logprobs"} if self.echo else {"logprobs"}
        if self.echo and route == "completions":
            needs |= {"echo"}
        if self.prompt_logprobs is not None:
            needs |= {"prompt_logprobs"}
        if self.n is not None and self.n > 1:
            needs |= {"n"}
        if self.has_grammar:
            needs |= {"json_schema"}
        if self.seed is not None and self.temperature != 0:
            needs |= {"seed"}
        if self.logit_bias:
            needs |= {"logit_bias"}
        if any(given := _sampling_of(self)):
            neutral = zip(_SAMPLING.items(), given, strict=True)
            needs |= {name for (name, nothing), value in neutral if value not in (None, nothing)}
        return needs


_FIRST_RARE = Body.__struct_fields__.index("echo")
_NO_RARE_FIELDS = astuple(Body())[_FIRST_RARE:]
# Engines take "20" for 20, so the router must too.
_decode_body = msgspec.json.Decoder(Body, strict=False).decode
_decode_list = msgspec.json.Decoder(list[msgspec.Raw]).decode
_decode_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_beside_the_prompt = attrgetter(
    "tools", "functions", "instructions", "documents", "chat_template", "chat_template_kwargs"
)
_sampling_of = attrgetter(*_SAMPLING)


def _salt(tenant: str, callers_salt: object = None) -> str:
    return hashlib.sha256(msgspec.json.encode([tenant, callers_salt])).hexdigest()


_tenants_salt = lru_cache(maxsize=4096)(_salt)


def _prompts_in(prompt: bytes) -> Sequence[bytes | msgspec.Raw]:
    return _decode_list(prompt) if prompt.startswith(b"[") else [prompt]


def read_body(data: bytes) -> Body:
    try:
        return _decode_body(data)
    except RecursionError:
        raise invalid(TOO_DEEP) from None
    except msgspec.ValidationError as error:
        field = re.search(r"`\$\.(\w+)", str(error))
        raise invalid(f"The body is wrong: {error}.", field[1] if field else None) from None
    except ValueError as error:
        raise invalid(f"The body is not valid JSON: {error}.") from None


def decode_as(shape: type[_Shape], data: bytes) -> _Shape:
    """Decodes a caller's JSON, or raises a 400."""
    try:
        return msgspec.json.decode(data, type=shape)
    except RecursionError:
        raise invalid(TOO_DEEP) from None
    except ValueError as error:
        raise invalid(f"The body is wrong: {error}.") from None


def edit_body(data: bytes, changes: Mapping[str, Any]) -> bytes:
    return msgspec.json.encode(edited_fields(data, changes))


def edited_fields(data: bytes, changes: Mapping[str, Any]) -> dict[str, Any]:
    """Sets top-level fields, or removes those set to None. The others keep their bytes."""
    fields: dict[str, Any] = _decode_fields(data)
    for name, value in changes.items():
        if value is None:
            fields.pop(name, None)
        else:
            fields[name] = value
    return fields


def check_count(field: str, count: int, limit: int, noun: str = "entries") -> None:
    if count > limit:
        raise invalid(f"{field} has {count:,} {noun}; the limit is {limit:,}.", field)


def check_conversation(field: str, items: msgspec.Raw, tools: msgspec.Raw) -> None:
    """Checks the size of a conversation that the router may have to translate."""
    with contextlib.suppress(ValueError, RecursionError):  # the translator names a wrong shape
        check_count("tools", len(_decode_list(tools or b"[]")), limits.TOOLS)
    with contextlib.suppress(ValueError, RecursionError):
        check_count(field, len(_decode_list(items)), limits.CONVERSATION_ITEMS)
    with contextlib.suppress(ValueError, RecursionError):
        check_count(field, count_parts(items), limits.CONVERSATION_PARTS, "content parts")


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
