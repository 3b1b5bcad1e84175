"""What a request allows: whether its answer can be put together from a stream, and resumed."""

import re
from typing import Any, NamedTuple

import msgspec

from crossdock_backends.routes import ONLY_READ
from crossdock_router.calls.bodies import Body

_PLAIN_TEXT = re.compile(rb'\{\s*"type"\s*:\s*"text"\s*\}|null|')
_MEDIA = re.compile(rb'"type"\s*:\s*"(?:image|input_|audio|video|file|prompt_embeds)')


class Terms(NamedTuple):
    limit: int | None
    limit_fields: tuple[str, ...]
    min_tokens: int
    stops: tuple[str, ...]
    has_tools: bool
    prompt: msgspec.Raw
    ids_will_do: bool
    """Token ids say all that the prompt does, which they do not of an image."""


class _Turn(msgspec.Struct):
    role: Any = None


def text_will_do(terms: Terms, route: str) -> bool:
    """Engines disagree on whether a last turn of the assistant's goes on, or is over."""
    if route == "completions":
        return bytes(terms.prompt).startswith(b'"')
    try:
        return bool(msgspec.json.decode(terms.prompt, type=list[_Turn])[-1].role != "assistant")
    except (ValueError, IndexError):
        return False


def can_be_assembled(body: Body, route: str) -> bool:
    """Engines give these only in a whole answer, or give them otherwise in a stream."""
    if body.echo or body.prompt_logprobs is not None or body.best_of or body.use_beam_search:
        return False
    return route not in ONLY_READ and not (body.audio or body.kv_transfer_params)


def terms_of_resuming(body: Body, route: str, sequences: int) -> Terms | None:
    """None if the engine has state that a prompt cannot carry, so the work must start again."""
    stops = (body.stop,) if isinstance(body.stop, str) else body.stop or ()
    if (
        route not in ("chat", "completions")
        or (route == "completions" and (body.max_tokens is None or body.suffix))
        or not can_be_assembled(body, route)
        or sequences > 1
        or body.seed is not None
        or _has_penalty(body)
        or _has_grammar(body)
        or body.return_token_ids
        or body.truncate_prompt_tokens
        or body.thinking_token_budget is not None
        or (stops and body.include_stop_str_in_output)
        or not (isinstance(stops, list | tuple) and all(isinstance(s, str) and s for s in stops))
    ):
        return None
    has_tools = body.has_tools
    prompt = body.messages if route == "chat" else body.prompt
    has_media = bool(_MEDIA.search(memoryview(prompt)))
    # Asked to keep a stop string, an engine also keeps it in a tool call, and keeps stop tokens.
    if stops and (
        has_tools or has_media or body.stop_token_ids or body.skip_special_tokens is False
    ):
        return None
    names = ("max_completion_tokens", "max_tokens")
    return Terms(
        body.token_limit,
        tuple([name for name in names if getattr(body, name) is not None]),
        body.min_tokens if isinstance(body.min_tokens, int) else 0,
        tuple(stops),
        has_tools,
        prompt,
        not has_media,
    )


def _has_penalty(body: Body) -> bool:
    scaled: tuple[Any, ...] = (body.repetition_penalty, body.repeat_penalty)
    added = body.presence_penalty or body.frequency_penalty or body.dry_multiplier or body.mirostat
    return bool(added) or any(value not in (None, 1) for value in scaled)


def _has_grammar(body: Body) -> bool:
    return (
        body.has_grammar
        or not _PLAIN_TEXT.fullmatch(bytes(body.response_format))
        or (body.tool_choice or body.function_call) not in (None, "auto", "none")
    )
