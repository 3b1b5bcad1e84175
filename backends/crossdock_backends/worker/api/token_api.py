"""vLLM's token API: render a chat request as token ids, generate ids, and derender the answer."""

import dataclasses
import itertools
import math
import uuid
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from crossdock_backends.worker.api import bodies, prompts
from crossdock_backends.worker.api.chat import ChatCall
from crossdock_backends.worker.api.generation import Call, Json
from crossdock_backends.worker.errors import RequestError
from crossdock_backends.worker.loading import Model
from crossdock_backends.worker.sampling import Sampling, Score
from crossdock_backends.worker.sequence import Delta, Sequence

_GRAMMAR_FIELDS = ("tools", "tool_choice", "parallel_tool_calls", "response_format")
_SAMPLING_FIELDS = (
    *(field.name for field in dataclasses.fields(Sampling)),
    *("n", "stop", "stop_token_ids", "include_stop_str_in_output", "ignore_eos", "stream_interval"),
)


class _ChatContext(Struct):
    """What render adds under `crossdock`, so that generate can go on from inside the answer."""

    prompt_tokens: Annotated[int, Meta(ge=1)] | None = None
    continues_prompt: bool = True
    grammar: Json = {}


class _GenerateBody(bodies.Body, kw_only=True):
    token_ids: list[int]
    sampling_params: Json
    request_id: str = msgspec.field(default_factory=lambda: uuid.uuid4().hex)
    stream: bool = False
    stream_options: Json = msgspec.field(default_factory=dict)
    crossdock: _ChatContext = msgspec.field(default_factory=_ChatContext)


class _SamplingBody(bodies.ToolsBody, kw_only=True):
    logprobs: bodies.Alternatives | None = None


class _Logprob(Struct):
    token_id: int
    logprob: float
    rank: int | None = None
    top_logprobs: list["_Logprob"] = []


class _Logprobs(Struct):
    content: list[_Logprob] | None = None


class _Choice(Struct):
    token_ids: list[int]
    logprobs: _Logprobs | None = None
    finish_reason: Literal["stop", "length"] | None = "stop"


class _CacheUsage(Struct):
    cached_tokens: bodies.Count | None = None


class _Usage(Struct):
    prompt_tokens_details: _CacheUsage | None = None


class _Generated(Struct):
    choices: Annotated[list[_Choice], Meta(min_length=1)]
    request_id: str | None = None
    usage: _Usage | None = None


class _DerenderBody(bodies.Body, kw_only=True):
    generate_response: _Generated
    chat_request: Json
    prompt_tokens: bodies.Count | None = None  # Not read, since the prompt's ids are counted.
    prompt_token_ids: list[int] = msgspec.field(default_factory=list)
    stream: Literal[False] = False


def render(model: Model, fields: Json) -> Json:
    """The generate request for a chat request, which is checked as the chat route checks it."""
    call = ChatCall(model, fields)
    body, sequence, defaults = call.body, call.sequences[0], _SamplingBody(model=model.name)
    sampling = {
        name: value
        for name in _SAMPLING_FIELDS
        if (value := getattr(body, name)) != getattr(defaults, name)
    }
    if isinstance(body.stop, str):
        sampling["stop"] = [body.stop]
    limits = {"max_tokens": sequence.max_tokens, "logprobs": sequence.logprobs}
    grammar = {name: fields[name] for name in _GRAMMAR_FIELDS if name in fields}
    return {
        "request_id": call.envelope["id"],
        "model": model.name,
        "token_ids": sequence.prompt,
        "sampling_params": sampling | bodies.without_nulls(limits),
        "stream": body.stream,
        "stream_options": body.stream_options,
        "priority": body.priority,
        "cache_salt": body.cache_salt or None,
        "crossdock": _ChatContext(len(sequence.prompt), call.continues_prompt, grammar),
    }


class GenerateCall(Call):
    """One request for token ids. Ids after the rendered prompt are the answer so far."""

    body: _SamplingBody

    def __init__(self, model: Model, fields: Json) -> None:
        asked = bodies.parse({"model": model.name} | fields, _GenerateBody)
        context, tokens = asked.crossdock, prompts.tokenize(model, asked.token_ids, "token_ids")
        shared = (*bodies.Body.__struct_fields__, "stream", "stream_options")
        body = bodies.parse(
            bodies.without_nulls(asked.sampling_params | context.grammar)
            | {name: getattr(asked, name) for name in shared}
            | {"return_token_ids": True, "return_weight_versions": True},
            _SamplingBody,
        )
        prompt = tokens[: context.prompt_tokens]
        if len(prompt) < (context.prompt_tokens or 0):
            raise RequestError("'token_ids' is shorter than its prompt.", param="token_ids")
        written = tokens[len(prompt) :]
        room = model.max_model_len - len(tokens)
        # As on vLLM, only this default applies here. Render writes the others into the request.
        default = model.sampling_defaults.get("max_tokens", max(1, room))
        max_tokens = default if body.token_limit is None else body.token_limit
        super().__init__(model, body, {"request_id": asked.request_id})
        self.sequences = self.make_sequences(
            [prompt],
            param="token_ids",
            max_tokens=len(written) + max_tokens,
            logprobs=body.logprobs,
            continues_prompt=context.continues_prompt,
            by_ids=True,
        )
        for sequence in self.sequences:
            # This restores the grammar's state, and a stop string that has begun.
            if any(delta.finish_reason for delta in _replay(sequence, written, [], "token_ids")):
                raise RequestError("'token_ids' holds an answer that has ended.", param="token_ids")
            # As in vLLM, the usage counts the answer so far as prompt.
            sequence.prompt, sequence.max_tokens = tokens, max_tokens

    def choice(self, index: int, deltas: list[Delta], *, first: bool) -> Json:
        content = [_integer_form(delta.score) for delta in deltas if delta.score]
        logprobs = None if self.body.logprobs is None else {"content": content}
        return {"logprobs": logprobs, "stop_reason": None}


def derender(model: Model, fields: Json) -> Json:
    """The chat completion for generated ids, which go through the chat route's own code."""
    body = bodies.parse({"model": model.name} | fields, _DerenderBody)
    generated, param = body.generate_response, "generate_response.choices"
    prompts.check_vocabulary(model, body.prompt_token_ids, "prompt_token_ids")
    longest = max(len(choice.token_ids) for choice in generated.choices)
    chat = bodies.without_nulls(body.chat_request) | {"model": model.name, "stream": False}
    chat |= {"n": len(generated.choices), "max_completion_tokens": longest}
    call = ChatCall(model, chat, body.prompt_token_ids)
    call.envelope["id"] = generated.request_id or call.envelope["id"]
    cache = (generated.usage or _Usage()).prompt_tokens_details or _CacheUsage()
    answers = []
    for sequence, choice in zip(call.sequences, generated.choices, strict=True):
        entries = (choice.logprobs or _Logprobs()).content or []
        if entries and [entry.token_id for entry in entries] != choice.token_ids:
            raise RequestError(f"'{param}' needs one logprob for each token id.", param=param)
        others = [other.token_id for entry in entries for other in entry.top_logprobs]
        prompts.check_vocabulary(model, choice.token_ids + others, param)
        scores = [_score(entry, call.body.top_logprobs) for entry in entries]
        sequence.max_tokens = len(choice.token_ids)
        sequence.cached_tokens = min(cache.cached_tokens or 0, len(sequence.prompt))
        deltas = _replay(sequence, choice.token_ids, scores, param)
        last = deltas.pop() if deltas else Delta(None, "", None, "length")
        if last.finish_reason == "length":  # The ids ran out, and only the caller knows why.
            last = dataclasses.replace(last, finish_reason=choice.finish_reason or "length")
        answers.append([*deltas, last])
    return call.whole_answer(answers)


def _replay(sequence: Sequence, tokens: list[int], scores: list[Score], param: str) -> list[Delta]:
    """The deltas of tokens that were generated before, up to the end of the answer."""
    deltas = []
    for token, score in itertools.zip_longest(tokens, scores):
        try:
            deltas.append(sequence.extend(token, score))
        except RequestError as error:
            raise RequestError(f"'{param}' breaks the grammar. {error}", param=param) from None
        if deltas[-1].finish_reason:
            break
    return deltas


def _integer_form(score: Score) -> Json:
    """vLLM's logprob entry, whose candidates are the sampled token and then the rest by rank."""
    ranks = {token: rank for rank, (token, _) in enumerate(score.top, 1)}
    candidates = [
        {"token_id": token, "logprob": logprob, "rank": ranks.get(token)}
        for token, logprob in ({score.token: score.logprob} | dict(score.top)).items()
    ]
    return candidates[0] | {"top_logprobs": candidates}


def _score(entry: _Logprob, alternatives: int) -> Score:
    top = sorted(entry.top_logprobs, key=lambda other: (-other.logprob, other.rank or math.inf))
    return Score(
        entry.token_id, entry.logprob, [(o.token_id, o.logprob) for o in top[:alternatives]]
    )
