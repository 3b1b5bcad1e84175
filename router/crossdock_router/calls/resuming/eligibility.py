"""Which endpoints could resume an answer, named by the feature that they need."""

import re

from crossdock_backends.dialects import PLAIN_CHAT, TOKEN_API
from crossdock_router.calls.bodies import Body
from crossdock_router.calls.partial import Partial
from crossdock_router.calls.request import Request

_PLAIN_FORMAT = re.compile(rb'\{\s*"type"\s*:\s*"text"\s*\}|null|')
_MEDIA = re.compile(rb'"type"\s*:\s*"(?:image|input_|audio|video|file|prompt_embeds)')
_ONE_PROMPT = re.compile(rb'"|\[\s*\d')

_NONE = frozenset[str]()
_COMPLETION = frozenset({"resume"})
_TOKENS, _TEXT = frozenset({TOKEN_API}), frozenset({PLAIN_CHAT})


def is_resumable(request: Request) -> bool:
    """False if the engine has state that a prompt cannot carry, such as a seed's position."""
    body = request.fields
    if request.route == "completions":
        # With no limit, each engine has a default of its own, which a seam would renew.
        if body.max_tokens is None or not _ONE_PROMPT.match(memoryview(body.prompt)):
            return False
    elif request.route != "chat":
        return False
    return (
        request.hints.resume
        and request.sequences == 1
        and (body.stop is None or stops_of(request) is not None)
        and (not body.response_format or bool(_PLAIN_FORMAT.fullmatch(bytes(body.response_format))))
        and (body.is_ordinary or not _has_state(body))
    )


def ways_to_keep(request: Request) -> frozenset[str]:
    """Returns the features with which new batch work could be preempted without loss."""
    if not is_resumable(request):
        return _NONE
    ways, body = ways_for(request), request.fields
    if not request.stream:
        return ways
    # A stream cannot restart, and these may turn out not to join up with what it has had.
    is_doubtful = body.wants_logprobs or body.return_token_ids or has_media(request)
    return _NONE if is_doubtful else ways - _TOKENS


def ways_to_resume(request: Request, partial: Partial) -> frozenset[str]:
    """Returns the features with which an endpoint could continue this partial answer."""
    if partial.weights is None or not partial.tokens or not is_resumable(request):
        return _NONE
    ways = ways_for(request)
    # Unstreamed work that began as text has log-probabilities in another form.
    if not partial.has_ids or (partial.choice and not request.stream):
        ways -= _TOKENS
    return ways if partial.is_plain_text else ways & _TOKENS


def stops_of(request: Request) -> list[str] | None:
    """Returns the request's stop strings, or None if they are malformed."""
    stop = request.fields.stop or []
    stops = [stop] if isinstance(stop, str) else stop
    return stops if isinstance(stops, list) and all(isinstance(s, str) for s in stops) else None


def has_media(request: Request) -> bool:
    """Whether the prompt has an image or other media, which token ids cannot carry."""
    return bool(_MEDIA.search(memoryview(request.fields.messages)))


def ways_for(request: Request) -> frozenset[str]:
    """Returns the features that can continue such a request, if it is resumable at all."""
    if request.route == "completions":
        return _COMPLETION
    # Derender would show the end tokens that `ignore_eos` lets through.
    by_tokens = _NONE if request.fields.ignore_eos or has_media(request) else _TOKENS
    return by_tokens if request.fields.has_tools else by_tokens | _TEXT


def _has_state(body: Body) -> bool:
    penalties = body.presence_penalty, body.frequency_penalty, body.dry_multiplier, body.mirostat
    # Engines give these only in a whole answer, or give them otherwise in a stream.
    whole_only = body.echo, body.best_of, body.use_beam_search, body.audio
    reported = body.return_weight_versions, body.return_prompt_text
    others = body.suffix, body.bad_words, body.truncate_prompt_tokens, body.has_grammar
    return (
        any((*penalties, *whole_only, *reported, *others))
        or any(scale not in (None, 1) for scale in (body.repetition_penalty, body.repeat_penalty))
        or any(v is not None for v in (body.seed, body.prompt_logprobs, body.thinking_token_budget))
        or (body.tool_choice or body.function_call) not in (None, "auto", "none")
    )
