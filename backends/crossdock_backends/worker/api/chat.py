"""`/v1/chat/completions`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from crossdock_backends.worker.api import bodies, prompts
from crossdock_backends.worker.api.generation import Json, make_sequences, token_ids
from crossdock_backends.worker.errors import RequestError
from crossdock_backends.worker.sequence import Delta

if TYPE_CHECKING:
    from crossdock_backends.worker.loading import Model


class ChatCall:
    id_prefix = "chatcmpl"
    reply_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, model: "Model", fields: Json) -> None:
        self._tokenizer = model.tokenizer
        self.body = body = bodies.parse(fields, bodies.ChatBody)
        if body.top_logprobs and not body.logprobs:
            raise RequestError("'top_logprobs' needs 'logprobs': true.", param="top_logprobs")
        by_ids = body.kv_transfer_params.prompt_token_ids is not None
        self.sequences = make_sequences(
            model,
            body,
            [prompts.tokenize_chat(model, body)],
            param=prompts.GIVEN_IDS if by_ids else "messages",
            max_tokens=body.token_limit,
            logprobs=body.top_logprobs if body.logprobs else None,
            continues_prompt=by_ids or body.continue_final_message,
            by_ids=by_ids,
        )
        ids = {"prompt_token_ids": self.sequences[0].prompt}
        self.about_prompt: Json = ids if body.return_token_ids else {}

    def choice(self, index: int, deltas: list[Delta]) -> Json:
        content = "".join(delta.text for delta in deltas)
        return {
            "index": index,
            "message": {"role": "assistant", "content": content, "refusal": None},
            "logprobs": self._logprobs(deltas),
            "finish_reason": deltas[-1].finish_reason,
        } | token_ids(self.body, deltas)

    def choice_chunks(self, index: int, deltas: list[Delta], *, first: bool) -> Iterator[Json]:
        role = {"role": "assistant"} if first else {}
        if first and self.body.return_token_ids:  # As in vLLM, the prompt's ids come alone.
            opening = role | {"content": ""}
            yield {"index": index, "delta": opening, "logprobs": None, "finish_reason": None}
            role = {}
        yield {
            "index": index,
            "delta": role | {"content": "".join(delta.text for delta in deltas)},
            "logprobs": self._logprobs(deltas),
            "finish_reason": deltas[-1].finish_reason,
        } | token_ids(self.body, deltas)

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
