"""Turns an engine's JSON answers into gRPC's replies."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec
from msgspec import Struct

from crossdock.v1 import inference_pb2 as pb
from crossdock_backends.events import Event, EventReader, Finish, Logprob, Reasoning, Text, ToolCall
from crossdock_backends.sse import parse_event
from crossdock_router.errors import reading_an_answer

_Answer = pb.GenerateResponse | pb.Choice


class _Candidate(Struct, gc=False):
    logprob: float | None = None
    rank: int | None = None
    decoded_token: str | None = None


class _Details(Struct, gc=False):
    """What `EventReader` leaves out. Chat has the prompt's fields beside its choices."""

    index: int = 0
    token_ids: list[int] | None = None
    prompt_token_ids: list[int] | None = None
    prompt_logprobs: list[dict[int, _Candidate] | None] | None = None
    choices: list[dict[str, Any]] | None = None


class _Embedding(Struct, gc=False):
    embedding: list[float]
    index: int = 0


class _Embeddings(Struct, gc=False):
    data: list[_Embedding]


class _Tokens(Struct, gc=False):
    tokens: list[int]
    token_strs: list[str] | None = None
    max_model_len: int | None = None


class AnswerReader:
    """A reader of the answer to one chat or completion `body`, whole or streamed."""

    def __init__(self, body: Mapping[str, Any], return_json: bool) -> None:
        prompt = body.get("prompt")
        has_prompts = isinstance(prompt, list) and len(prompt) > 1 and type(prompt[0]) is not int
        self._has_several = has_prompts or body.get("n") not in (None, 1)
        self._return_json = return_json
        # Most calls ask for none of this, and their chunks are then parsed only once.
        self._has_details = self._has_several or return_json or bool(body.get("return_token_ids"))
        self._has_details |= body.get("prompt_logprobs") is not None
        self._readers = defaultdict[int, EventReader](EventReader)
        self._finish = Finish("")

    def read(self, data: bytes, whole: bool = False) -> pb.GenerateResponse:
        """The reply for a `whole` answer, or for the next server-sent events of a stream."""
        reply = pb.GenerateResponse()
        with reading_an_answer():
            if self._has_details:
                chunks = [data] if whole else [parse_event(e)[1] for e in data.split(b"\n\n")]
                self._read_details(reply, [c for c in chunks if c and c != b"[DONE]"], whole)
            else:
                self._finish = _add_events(reply, self._events(0, data, whole)) or self._finish
        return reply

    def finish(self, reply: pb.GenerateResponse) -> None:
        """Says how the first choice ended, which only a call's last reply does."""
        reply.finish_reason, reply.stop_sequence = self._finish.reason, self._finish.stop or ""

    def _events(self, index: int, data: bytes, whole: bool) -> Iterable[Event]:
        reader = self._readers[index]
        return reader.read_whole(data) if whole else reader.read_stream(data)

    def _read_details(self, reply: pb.GenerateResponse, chunks: list[bytes], whole: bool) -> None:
        choices: dict[int, pb.Choice] = {}
        for chunk in chunks:
            if self._return_json:
                reply.json.append(chunk.decode())
            shared = msgspec.json.decode(chunk, type=_Details, strict=False)
            for position, fields in enumerate(shared.choices or ()):
                own = msgspec.convert({"index": position} | fields, _Details, strict=False)
                alone = msgspec.json.encode({"choices": [fields]})
                alone = alone if whole else b"data: %b\n\n" % alone
                events = list(self._events(own.index, alone, whole))
                if own.index == 0:
                    self._finish = _add_events(reply, events) or self._finish
                    _add_details(reply, own, shared)
                if self._has_several:
                    if own.index not in choices:
                        choices[own.index] = reply.choices.add(index=own.index)
                    choice = choices[own.index]
                    if finish := _add_events(choice, events):
                        choice.finish_reason = finish.reason
                        choice.stop_sequence = finish.stop or ""
                    _add_details(choice, own, shared)


def _add_events(answer: _Answer, events: Iterable[Event]) -> Finish | None:
    text, finish = "", None  # A message's field is copied at each change, so it is set once.
    for event in events:
        if isinstance(event, Text):
            text += event.text
            if event.logprobs:
                answer.logprobs.extend(map(_logprob, event.logprobs))
        elif isinstance(event, Reasoning):
            answer.reasoning += event.text
        elif isinstance(event, ToolCall):
            answer.tool_calls.add(**msgspec.structs.asdict(event))
        elif isinstance(event, Finish):
            finish = event
        else:
            answer.refusal += event.text
    answer.text += text
    return finish


def _logprob(score: Logprob) -> pb.TokenLogprob:
    return pb.TokenLogprob(
        token=score.token,
        logprob=score.logprob,
        top=map(_logprob, score.top_logprobs or ()),
        token_bytes=bytes(score.bytes or ()),
    )


def _add_details(answer: _Answer, own: _Details, shared: _Details) -> None:
    answer.token_ids.extend(own.token_ids or ())
    if not answer.prompt_token_ids:
        answer.prompt_token_ids.extend(own.prompt_token_ids or shared.prompt_token_ids or ())
    for position in own.prompt_logprobs or shared.prompt_logprobs or ():
        answer.prompt_logprobs.add(
            by_token_id={
                token_id: pb.TokenLogprob(
                    token=c.decoded_token or "", logprob=c.logprob, rank=c.rank or 0
                )
                for token_id, c in (position or {}).items()
            }
        )


def embed_reply(data: bytes) -> pb.EmbedResponse:
    with reading_an_answer():
        items = msgspec.json.decode(data, type=_Embeddings).data
    ordered = sorted(items, key=lambda item: item.index)
    return pb.EmbedResponse(embeddings=[pb.Embedding(values=item.embedding) for item in ordered])


def rerank_reply(data: bytes) -> pb.RerankResponse:
    reply = pb.RerankResponse()
    with reading_an_answer():
        for result in msgspec.json.decode(data)["results"]:
            index, score = result["index"], result["relevance_score"]
            document = result.get("document")
            text = document.get("text") if isinstance(document, dict) else document
            reply.results.add(index=index, relevance_score=score, document=text)
    return reply


def tokenize_reply(data: bytes) -> pb.TokenizeResponse:
    with reading_an_answer():
        found = msgspec.json.decode(data, type=_Tokens)
        return pb.TokenizeResponse(
            token_ids=found.tokens,
            token_strs=found.token_strs,
            max_model_len=found.max_model_len or 0,
        )
