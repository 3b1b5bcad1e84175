"""`/v1/chat/completions`."""

import uuid
from collections.abc import Iterator
from typing import TYPE_CHECKING

from crossdock_backends.worker.api import bodies, prompts
from crossdock_backends.worker.api.generation import (
    Json,
    make_sequences,
    openai_envelope,
    vllm_fields,
)
from crossdock_backends.worker.api.structure import Structure
from crossdock_backends.worker.errors import RequestError
from crossdock_backends.worker.sequence import Delta
from crossdock_backends.worker.tool_calls import CallPiece, CallReader

if TYPE_CHECKING:
    from crossdock_backends.worker.loading import Model


class ChatCall:
    """One chat request. A `prompt` stands for its messages, if they have been rendered before."""

    def __init__(self, model: "Model", fields: Json, prompt: list[int] | None = None) -> None:
        self._model, self._tokenizer = model, model.tokenizer
        self.body = body = bodies.parse(model.sampling_defaults | fields, bodies.ChatBody)
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        self.envelope = openai_envelope(model, "chatcmpl", kind)
        if body.top_logprobs and not body.logprobs:
            raise RequestError("'top_logprobs' needs 'logprobs': true.", param="top_logprobs")
        by_ids = body.kv_transfer_params.prompt_token_ids is not None
        self.continues_prompt = by_ids or body.continue_final_message
        structure = Structure(model, body)
        self.sequences = make_sequences(
            model,
            body,
            [prompt or prompts.tokenize_chat(model, body)],
            structure,
            param=prompts.GIVEN_IDS if by_ids else "messages",
            max_tokens=body.token_limit,
            logprobs=body.top_logprobs if body.logprobs else None,
            continues_prompt=self.continues_prompt,
            by_ids=by_ids,
        )
        is_json = structure.answer is not None
        self._readers = [
            CallReader(only_at_start=is_json) for _ in self.sequences if structure.tools
        ]
        ids = {"prompt_token_ids": self.sequences[0].prompt}
        self.about_prompt: Json = ids if body.return_token_ids else {}

    def choice(self, index: int, deltas: list[Delta]) -> Json:
        message, finish_reason = self._read(index, deltas)
        for call in message.get("tool_calls", ()):
            del call["index"]
        return {
            "index": index,
            "message": {"role": "assistant", "content": None, "refusal": None} | message,
            "logprobs": self._logprobs(deltas),
            "finish_reason": finish_reason,
        } | vllm_fields(self._model, self.body, self.sequences[index], deltas)

    def choice_chunks(self, index: int, deltas: list[Delta], *, first: bool) -> Iterator[Json]:
        role = {"role": "assistant"} if first else {}
        if first and self.body.return_token_ids:  # As in vLLM, the prompt's ids come alone.
            opening = role | {"content": ""}
            yield {"index": index, "delta": opening, "logprobs": None, "finish_reason": None}
            role = {}
        message, finish_reason = self._read(index, deltas)
        yield {
            "index": index,
            "delta": role | message,
            "logprobs": self._logprobs(deltas),
            "finish_reason": finish_reason,
        } | vllm_fields(self._model, self.body, self.sequences[index], deltas)

    def _read(self, index: int, deltas: list[Delta]) -> tuple[Json, str | None]:
        """The next content and tool calls of a choice, and its finish reason."""
        text, finish_reason = "".join(delta.text for delta in deltas), deltas[-1].finish_reason
        if not self._readers:
            return {"content": text}, finish_reason
        reader = self._readers[index]
        text, pieces = reader.feed(text, last=finish_reason is not None)
        message: Json = {"content": text} if text or not pieces else {}
        if pieces:
            message["tool_calls"] = list(map(_tool_call, pieces))
        return message, "tool_calls" if reader.calls and finish_reason == "stop" else finish_reason

    def _logprobs(self, deltas: list[Delta]) -> Json | None:
        if not self.body.logprobs:
            return None
        content = [
            self._entry(score.token, score.logprob)
            | {"top_logprobs": [self._entry(*other) for other in score.top]}
            for delta in deltas
            if (score := delta.score)
        ]
        return {"content": content, "refusal": None}

    def _entry(self, token: int, logprob: float) -> Json:
        return {
            "token": self._tokenizer.token_text(token),
            "logprob": logprob,
            "bytes": list(self._tokenizer.token_bytes(token)),
        }


def _tool_call(piece: CallPiece) -> Json:
    if piece.name is None:
        return {"index": piece.index, "function": {"arguments": piece.arguments}}
    function = {"name": piece.name, "arguments": piece.arguments}
    call_id = f"call_{uuid.uuid4().hex[:24]}"
    return {"index": piece.index, "id": call_id, "type": "function", "function": function}
