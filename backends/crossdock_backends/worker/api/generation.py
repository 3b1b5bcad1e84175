"""What the routes that generate share: making sequences, and sending their answers."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec
from aiohttp import web

from crossdock_backends.dialects import DEFAULT_VERSION
from crossdock_backends.worker.api import prompts
from crossdock_backends.worker.api.bodies import GenerationBody
from crossdock_backends.worker.api.structure import Structure
from crossdock_backends.worker.engine import Engine
from crossdock_backends.worker.errors import RequestError
from crossdock_backends.worker.loading import Model
from crossdock_backends.worker.sampling import Sampler, Sampling
from crossdock_backends.worker.sequence import Delta, Sequence
from crossdock_backends.worker.text_stream import TextStream

Json = dict[str, Any]

_MAX_CHOICES = 4096


class Call(ABC):
    """One request to a route that generates text."""

    sequences: list[Sequence]

    def __init__(self, model: Model, body: GenerationBody, envelope: Json) -> None:
        """`envelope` has the fields that a whole answer, or every chunk, starts with."""
        self.model, self.body, self.envelope = model, body, envelope
        self.structure = Structure(model, body)
        self.about_prompt: Json = {}
        """The fields that go beside the choices of a whole answer, or of the first chunk."""

    @abstractmethod
    def choice(self, index: int, deltas: list[Delta], *, first: bool) -> Json:
        """The route's own fields for these deltas. With `first`, they begin the answer."""

    def choice_chunks(self, index: int, deltas: list[Delta], *, first: bool) -> Iterator[Json]:
        yield self._full_choice(index, deltas, first=first)

    def make_sequences(
        self,
        all_prompts: list[list[int]],
        *,
        param: str,
        max_tokens: int | None,
        logprobs: int | None,
        continues_prompt: bool,
        by_ids: bool,
        score_prompt: bool = False,
    ) -> list[Sequence]:
        """`n` sequences for each prompt. As on vLLM, an answer ends where the context does."""
        model, body, matcher = self.model, self.body, self.structure.matcher
        if len(all_prompts) * body.n > _MAX_CHOICES:
            raise RequestError(f"A request may ask for at most {_MAX_CHOICES} choices.", param="n")
        for prompt in all_prompts:
            prompts.check_length(model, len(prompt), int(max_tokens != 0), param)
        prompts.check_vocabulary(model, body.logit_bias, "logit_bias")
        stops = list(filter(None, [body.stop] if isinstance(body.stop, str) else body.stop))
        sampling = msgspec.convert(body, Sampling, from_attributes=True)
        limit = model.max_model_len if max_tokens is None else max_tokens
        end_tokens = () if body.ignore_eos and not matcher else model.end_tokens
        return [
            Sequence(
                prompt=prompt,
                max_tokens=min(model.max_model_len - len(prompt), limit),
                sampler=Sampler(sampling, choice),
                text=TextStream(
                    # A model's markers for a tool call may be special tokens.
                    partial(model.tokenizer.decode, keep_special=bool(self.structure.tools)),
                    stops,
                    prompt if continues_prompt else (),
                    carries=by_ids and max_tokens != 0,
                    keeps_stop=body.include_stop_str_in_output,
                ),
                end_tokens=body.stop_token_ids.union(end_tokens),
                priority=body.priority,
                logprobs=logprobs,
                score_prompt=score_prompt,
                grammar=matcher and matcher.copy(),
                cache_salt=body.cache_salt,
            )
            for prompt in all_prompts
            for choice in range(body.n)
        ]

    async def answer(
        self, request: web.Request, engine: Engine[Sequence, Delta]
    ) -> web.StreamResponse:
        with engine.submit(self.sequences) as results:
            if self.body.stream:
                return await _stream(request, _chunks(self, results))
            deltas: dict[Sequence, list[Delta]] = {sequence: [] for sequence in self.sequences}
            async for sequence, delta in results:
                deltas[sequence].append(delta)
        return json_response(self.whole_answer(list(deltas.values())))

    def whole_answer(self, deltas: list[list[Delta]]) -> Json:
        choices = [self._full_choice(index, own, first=True) for index, own in enumerate(deltas)]
        return self.envelope | {"choices": choices, "usage": _usage(self)} | self.about_prompt

    def _full_choice(self, index: int, deltas: list[Delta], *, first: bool) -> Json:
        """A choice with what vLLM adds on every route: token ids, stop reason and weights."""
        sequence, last = self.sequences[index], deltas[-1]
        fields: Json = {"index": index, "finish_reason": last.finish_reason}
        fields |= self.choice(index, deltas, first=first)
        if self.body.return_token_ids:
            fields["token_ids"] = [delta.token for delta in deltas if delta.token is not None]
        if last.finish_reason:
            # vLLM names an end token only if it is not the tokenizer's own.
            named = last.token in sequence.end_tokens - self.model.tokenizer.end_tokens
            fields["stop_reason"] = last.token if named else sequence.text.stopped_at
            if self.body.return_weight_versions:
                span = {"version": DEFAULT_VERSION, "start": 0, "end": sequence.generated}
                fields["weight_versions"] = [span]
        return fields


def openai_envelope(model: Model, id_prefix: str, kind: str) -> Json:
    return {
        "id": f"{id_prefix}-{uuid.uuid4().hex}",
        "object": kind,
        "created": int(time.time()),
        "model": model.name,
        "system_fingerprint": model.fingerprint,
    }


def json_response(body: object, status: int = 200) -> web.Response:
    return web.Response(
        body=msgspec.json.encode(body), status=status, content_type="application/json"
    )


async def _chunks(
    call: Call, results: AsyncIterator[tuple[Sequence, Delta]]
) -> AsyncIterator[Json]:
    indices = {sequence: index for index, sequence in enumerate(call.sequences)}
    body, envelope, about_prompt = call.body, call.envelope, call.about_prompt
    unsent: dict[Sequence, list[Delta]] = {}
    async for sequence, delta in results:
        first = sequence not in unsent
        deltas = unsent.setdefault(sequence, [])
        deltas.append(delta)
        is_due = len(deltas) >= body.stream_interval and (
            body.return_token_ids or any(each.text or each.score for each in deltas)
        )
        if first or is_due or delta.finish_reason:
            unsent[sequence] = []
            for choice in call.choice_chunks(indices[sequence], deltas, first=first):
                yield envelope | {"choices": [choice]} | about_prompt
                about_prompt = {}
    if body.stream_options.include_usage:
        yield envelope | {"choices": [], "usage": _usage(call)}


async def _stream(request: web.Request, chunks: AsyncIterator[Json]) -> web.StreamResponse:
    # Until the first token exists nothing is sent, so a failure still gets its own status.
    first = await anext(chunks)
    response = web.StreamResponse(
        headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}
    )
    with suppress(ConnectionError):
        await response.prepare(request)
        await response.write(_event(first))
        try:
            async for chunk in chunks:
                await response.write(_event(chunk))
        except RequestError as error:
            await response.write_eof(_event(error.body()))
        else:
            await response.write_eof(b"data: [DONE]\n\n")
    return response


def _event(body: Json) -> bytes:
    return b"data: " + msgspec.json.encode(body) + b"\n\n"


def _usage(call: Call) -> Json:
    one_per_prompt = call.sequences[:: call.body.n]
    prompt_tokens = sum(len(sequence.prompt) for sequence in one_per_prompt)
    completion_tokens = sum(sequence.generated for sequence in call.sequences)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {
            "cached_tokens": sum(sequence.cached_tokens for sequence in one_per_prompt)
        },
    }
