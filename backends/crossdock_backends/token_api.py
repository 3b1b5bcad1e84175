"""The bodies of vLLM's token API: render a chat request, generate token ids, and derender them."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from crossdock_backends.failures import EngineFailure

Json = dict[str, Any]

# Sampling parameters whose state an engine cannot rebuild from a prompt, with their idle values.
# A repetition penalty is not one: it counts the prompt's tokens as it does the answer's.
_STATEFUL: dict[str, tuple[object, ...]] = {
    "seed": (None,),
    "presence_penalty": (None, 0),
    "frequency_penalty": (None, 0),
    "structured_outputs": (None,),
    "thinking_token_budget": (None,),
    "bad_words": (None, []),
}
# A parser may change these while the request is rendered, and derender does not.
_DECODING = ("skip_special_tokens", "spaces_between_special_tokens")


class Rendered:
    """A chat request as the engine would run it, with the server's defaults filled in."""

    def __init__(self, answer: bytes) -> None:
        try:
            self._fields: Json = msgspec.json.decode(answer, type=dict[str, msgspec.Raw])
            self.sampling = msgspec.json.decode(self._fields["sampling_params"], type=Json)
            self.max_tokens = int(self.sampling["max_tokens"])
            self.prompt_ids = compact_ids(bytes(self._fields["token_ids"])[1:-1])
            """The prompt's token ids, as the JSON text between the list's brackets."""
        except (ValueError, TypeError, KeyError) as error:
            raise EngineFailure(f"The engine's rendered request is malformed: {error!r}") from None

    @property
    def prompt_tokens(self) -> int:
        return count_ids(self.prompt_ids)

    @property
    def stateful_parameter(self) -> str | None:
        """The sampling parameter that keeps the answer from being resumed, if there is one."""
        return next((n for n, idle in _STATEFUL.items() if self.sampling.get(n) not in idle), None)

    def generate_body(self, output_ids: Sequence[int], stream_interval: int | None) -> Json:
        """The request for the rest of the answer. With no `stream_interval` it does not stream."""
        sampling = self.sampling | {"max_tokens": self.max_tokens - len(output_ids)}
        if min_tokens := sampling.get("min_tokens"):
            sampling["min_tokens"] = max(0, min_tokens - len(output_ids))
        body = self._fields | {"token_ids": joined_ids(self.prompt_ids, output_ids)}
        body |= {"sampling_params": sampling, "return_token_ids": None, "stream": False}
        if stream_interval:
            sampling["stream_interval"] = stream_interval
            body |= {"stream": True, "stream_options": {"include_usage": True}}
        return body

    def derender_body(
        self, chat_request: Mapping[str, Any], choice: Json, usage: Json | None
    ) -> Json:
        """The request that parses all of the answer's ids, which `choice` holds, in one go."""
        prompt_ids = joined_ids(self.prompt_ids, ())
        generated = {"request_id": self._fields.get("request_id", "chatcmpl"), "usage": usage}
        if "return_token_ids" in chat_request:
            generated["prompt_token_ids"] = prompt_ids
        decoding = {name: self.sampling[name] for name in _DECODING if name in self.sampling}
        return {
            "model": chat_request.get("model"),
            "generate_response": generated | {"choices": [choice]},
            "prompt_tokens": self.prompt_tokens,
            "prompt_token_ids": prompt_ids,
            "chat_request": {**chat_request, **decoding},
        }


def count_ids(ids: bytes) -> int:
    return ids.count(b",") + 1


def compact_ids(ids: bytes | memoryview) -> bytes:
    """Token ids as JSON text without spaces. A long prompt's ids are too slow to parse."""
    return bytes(ids).replace(b" ", b"")


def joined_ids(prompt_ids: bytes, output_ids: Sequence[int]) -> msgspec.Raw:
    """The JSON list of a prompt's ids and then an answer's."""
    more = b"," + msgspec.json.encode(output_ids)[1:] if output_ids else b"]"
    return msgspec.Raw(b"[%b%b" % (prompt_ids, more))
