"""`/v1/chat/completions`."""

import uuid
from collections.abc import Iterator

from crossdock_backends.worker.api import bodies, prompts
from crossdock_backends.worker.api.generation import Call, Json, openai_envelope
from crossdock_backends.worker.errors import RequestError
from crossdock_backends.worker.loading import Model
from crossdock_backends.worker.sequence import Delta
from crossdock_backends.worker.tool_calls import CallPiece, CallReader


class ChatCall(Call):
    """One chat request. A `prompt` stands for its messages, if they have been rendered before."""

    body: bodies.ChatBody

    def __init__(self, model: Model, fields: Json, prompt: list[int] | None = None) -> None:
        body = bodies.parse(model.sampling_defaults | fields, bodies.ChatBody)
        if body.top_logprobs and not body.logprobs:
            raise RequestError("'top_logprobs' needs 'logprobs': true.", param="top_logprobs")
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        super().__init__(model, body, openai_envelope(model, "chatcmpl", kind))
        given = body.kv_transfer_params.prompt_token_ids
        self.continues_prompt = given is not None or body.continue_final_message
        self.sequences = self.make_sequences(
            [prompt or prompts.tokenize_chat(model, body, given)],
            param="messages" if given is None else prompts.GIVEN_IDS,
            max_tokens=body.token_limit,
            logprobs=body.top_logprobs if body.logprobs else None,
            continues_prompt=self.continues_prompt,
            by_ids=given is not None,
        )
        is_json = self.structure.answer is not None
        self._readers = [
            CallReader(only_at_start=is_json) for _ in self.sequences if self.structure.tools
        ]
        if body.return_token_ids:
            self.about_prompt = {"prompt_token_ids": self.sequences[0].prompt}

    def choice(self, index: int, deltas: list[Delta], *, first: bool) -> Json:
        message, finish_reason = self._read(index, deltas)
        fields = {"logprobs": self._logprobs(deltas), "finish_reason": finish_reason}
        if self.body.stream:
            return {"delta": {"role": "assistant"} | message if first else message} | fields
        for call in message.get("tool_calls", ()):
            del call["index"]
        return {
            "message": {"role": "assistant", "content": None, "refusal": None} | message
        } | fields

    def choice_chunks(self, index: int, deltas: list[Delta], *, first: bool) -> Iterator[Json]:
        if first and self.body.return_token_ids:  # As in vLLM, the prompt's ids come alone.
            opening = {"role": "assistant", "content": ""}
            yield {"index": index, "delta": opening, "logprobs": None, "finish_reason": None}
            first = False
        yield from super().choice_chunks(index, deltas, first=first)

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
            "token": self.model.tokenizer.token_text(token),
            "logprob": logprob,
            "bytes": list(self.model.tokenizer.token_bytes(token)),
        }


def _tool_call(piece: CallPiece) -> Json:
    if piece.name is None:
        return {"index": piece.index, "function": {"arguments": piece.arguments}}
    function = {"name": piece.name, "arguments": piece.arguments}
    call_id = f"call_{uuid.uuid4().hex[:24]}"
    return {"index": piece.index, "id": call_id, "type": "function", "function": function}
