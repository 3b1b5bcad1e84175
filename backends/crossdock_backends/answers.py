"""Checks an engine's whole answer. Success means a finish reason and no error."""

import re
from typing import Any

import msgspec

from crossdock_backends.failures import EngineFailure, read_error
from crossdock_backends.usage import Tokens, Usage, of_choices

_find_prompt_ids = re.compile(rb'"prompt_token_ids": ?(?=\[[0-9 \]])').search
BROKEN_FINISHES = ("abort", "error")
RESPONSE_ENDS = ("completed", "incomplete")
_LIST_FIELDS = {"embeddings": "data", "rerank": "results", "tokenize": "tokens"}


class _Choice(msgspec.Struct, gc=False):
    index: int | None = 0
    finish_reason: str | None = None
    usage: Usage | None = None


class _Response(msgspec.Struct, gc=False):
    status: Any = None
    usage: Usage | None = None


class Answer(msgspec.Struct, gc=False):
    """The fields of an answer or event that decide its outcome. The others are not parsed."""

    choices: list[_Choice] | None = None
    usage: Usage | None = None
    error: Any = None
    object: Any = None
    status: Any = None
    type: Any = None
    response: _Response | None = None
    x_groq: _Response | None = None
    data: msgspec.Raw = msgspec.Raw()
    results: msgspec.Raw = msgspec.Raw()
    tokens: msgspec.Raw = msgspec.Raw()


class _Score(msgspec.Struct):
    index: int
    score: float
    document: Any = None


_decode = msgspec.json.Decoder(Answer, strict=False).decode
_decode_list = msgspec.json.Decoder(list[msgspec.Raw]).decode
_decode_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


def read_answer(data: bytes) -> Answer:
    try:
        answer = _decode(data)
    except (ValueError, RecursionError) as error:
        raise EngineFailure(f"The engine's answer is not OpenAI-shaped JSON: {error}") from None
    if answer.error or answer.object == "error":
        raise read_error(data, None)
    return answer


def with_model(data: bytes, model: str) -> bytes:
    """An answer or an event that names `model` in place of the engine's name for it."""
    if b'"model"' not in data:
        return data
    try:
        fields: dict[str, Any] = _decode_fields(data)
    except (ValueError, RecursionError):
        return data  # A later step reports the malformed JSON.
    if "model" in fields:
        fields["model"] = model
    elif "response" in fields:
        fields["response"] = msgspec.Raw(with_model(bytes(fields["response"]), model))
    return msgspec.json.encode(fields)


def with_usage(data: bytes, tokens: Tokens | None) -> bytes:
    """An answer or a chunk with these counts where OpenAI's clients look for them, or none."""
    fields: dict[str, Any] = _decode_fields(data)
    fields["usage"] = tokens and tokens.as_usage(msgspec.json.decode(fields.get("usage", b"null")))
    return msgspec.json.encode(fields)


def _rerank_results(body: bytes) -> bytes:
    """SGLang reranks with a bare list, where the others answer as Cohere's API does."""
    try:
        scores = msgspec.json.decode(body, type=list[_Score])
    except (ValueError, RecursionError):
        return body
    results = [
        {"index": each.index, "relevance_score": each.score}
        | ({} if each.document is None else {"document": {"text": each.document}})
        for each in scores
    ]
    return msgspec.json.encode({"results": results})


def split_prompt_ids(chunk: bytes) -> tuple[bytes, memoryview | None]:
    """The chunk with its prompt's ids replaced by null, and the ids.

    Parsing the ids of an agent's long prompt would take 1 ms.
    """
    found = _find_prompt_ids(chunk)
    if not found or (end := chunk.find(b"]", found.end())) < 0:
        return chunk, None
    start = found.end()
    return chunk[:start] + b"null" + chunk[end + 1 :], memoryview(chunk)[start + 1 : end]


def aborted(reason: str) -> EngineFailure:
    return EngineFailure(f"The engine gave up on the request (finish reason {reason!r}).")


def judge_answer(
    body: bytes, route: str, per_prompt: int = 1, vectors: int | None = None
) -> tuple[bytes, Tokens | None]:
    """Returns a complete answer in its route's usual shape, with its counts. Raises for any other.

    `per_prompt` is the request's `n`, and `vectors` the number of texts that it asked to embed.
    """
    if route == "rerank":
        body = _rerank_results(body)
    answer = read_answer(body)
    if route in _LIST_FIELDS or route == "responses":
        _check_other_route(answer, route, vectors)
        if route == "tokenize":  # no model has run
            return body, Tokens()
        tokens = answer.usage.tokens() if answer.usage else None
        return body if tokens or not answer.usage else with_usage(body, None), tokens
    if not answer.choices:
        raise _incomplete()
    for choice in answer.choices:
        if not choice.finish_reason:
            raise _incomplete()
        if choice.finish_reason in BROKEN_FINISHES:
            raise aborted(choice.finish_reason)
    if answer.usage and (tokens := answer.usage.standard_tokens()):
        return body, tokens
    if usage := answer.usage or (answer.x_groq and answer.x_groq.usage):
        tokens = usage.tokens()
        if tokens and usage is answer.usage and usage.is_standard(tokens):
            return body, tokens
    elif each := [choice.usage.tokens() for choice in answer.choices if choice.usage]:
        believed = [tokens for tokens in each if tokens]
        tokens = of_choices(believed, per_prompt) if believed == each else None
    else:
        return body, None
    return with_usage(body, tokens), tokens


def _check_other_route(answer: Answer, route: str, vectors: int | None) -> None:
    if route == "responses":
        if answer.status not in RESPONSE_ENDS:
            raise _incomplete()
    elif bytes(memoryview(getattr(answer, _LIST_FIELDS[route]))[:1]) != b"[":
        raise _incomplete()
    elif vectors is not None and (given := len(_decode_list(answer.data))) != vectors:
        raise EngineFailure(f"The engine returned {given} vectors for {vectors} inputs.")


def _incomplete() -> EngineFailure:
    return EngineFailure("The engine's answer is incomplete: it has no finish reason.")


_VERSIONS = re.compile(rb'(?<="weight_versions":) ?\[(?:"(?:[^"\\]|\\.)*+"|[^\]"])*+\]')


def weight_versions(answer: bytes) -> list[str]:
    """The weight versions that wrote an answer or a stream's last chunk, if vLLM names them."""
    try:
        spans = (span for found in _VERSIONS.findall(answer) for span in msgspec.json.decode(found))
        return [str(span["version"]) for span in spans]
    except (ValueError, LookupError, TypeError):
        return []


def without_weight_versions(answer: bytes) -> bytes:
    return _VERSIONS.sub(b"null", answer)
