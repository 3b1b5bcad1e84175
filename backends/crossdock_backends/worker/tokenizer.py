"""Text to tokens and back, and the model's chat template."""

import inspect
import re
from pathlib import Path
from typing import Any

from tokenizers import decoders

from crossdock_backends.worker import tool_calls
from crossdock_backends.worker.errors import RequestError, WorkerError

_OPEN_END = "CROSSDOCK_GOES_ON_HERE"


class Tokenizer:
    """A model's tokenizer and chat template."""

    def __init__(self, folder: Path) -> None:
        # transformers takes seconds to import, and the worker's port must answer before that.
        from transformers import AutoTokenizer
        from transformers.convert_slow_tokenizer import bytes_to_unicode

        self._wrapper: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        # The Rust tokenizer is used directly: unlike its wrapper it is safe across threads.
        self._core: Any = getattr(self._wrapper, "backend_tokenizer", None)
        if self._core is None:
            raise WorkerError(f"The tokenizer in {folder} is not supported: no tokenizer.json.")
        self._core.no_truncation()
        self._core.no_padding()
        self._added = set(self._core.get_added_tokens_decoder())
        self._template_options = set(
            inspect.signature(self._wrapper.apply_chat_template).parameters
        ) | {"messages"}
        self._byte_of: dict[str, int] = {}
        if isinstance(self._core.decoder, decoders.ByteLevel):
            self._byte_of = {letter: byte for byte, letter in bytes_to_unicode().items()}

    @property
    def has_chat_template(self) -> bool:
        return bool(self._wrapper.chat_template)

    @property
    def end_tokens(self) -> set[int]:
        return {self._wrapper.eos_token_id} - {None}

    def as_json(self) -> str:
        return str(self._core.to_str())

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        # Only the batch call releases the GIL.
        [encoding] = self._core.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)

    def encode_pair(self, first: str, second: str) -> tuple[list[int], list[int]]:
        """The tokens of two texts as one input, and the segment that each token is in."""
        [encoding] = self._core.encode_batch_fast([(first, second)])
        return list(encoding.ids), list(encoding.type_ids)

    def pieces(self, tokens: list[int]) -> list[str]:
        return [self._core.id_to_token(token) for token in tokens]

    def encode_chat(
        self,
        messages: list[dict[str, Any]],
        variables: dict[str, Any],
        *,
        tools: list[dict[str, Any]] | None = None,
        opens_answer: bool = True,
        leaves_open: bool = False,
    ) -> list[int]:
        """The prompt's tokens.

        `opens_answer` starts a new turn, and `leaves_open` stops inside the last message.
        """
        if reserved := self._template_options.intersection(variables):
            param = f"chat_template_kwargs.{min(reserved)}"
            raise RequestError(f"'{param}' cannot be set.", param=param)
        if tool_calls.OPEN not in str(self._wrapper.chat_template):
            messages, tools = tool_calls.spell_out(messages, tools or []), None
        if leaves_open:  # transformers' own way lets a template trim the message's end.
            *earlier, last = messages
            messages = [*earlier, last | {"content": last["content"] + _OPEN_END}]
        try:
            text = self._wrapper.apply_chat_template(
                messages,
                tools=tools or None,
                add_generation_prompt=opens_answer,
                tokenize=False,
                **variables,
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise RequestError(
                f"The model's chat template refused these messages: {error}", param="messages"
            ) from None
        if leaves_open:
            text, found, _ = text.rpartition(_OPEN_END)
            if not found:
                raise RequestError(
                    "'continue_final_message' needs a chat template that shows the last message.",
                    param="continue_final_message",
                )
        return self.encode(text, add_special_tokens=False)

    def decode(self, tokens: list[int], *, keep_special: bool = False) -> str:
        return str(self._core.decode(tokens, skip_special_tokens=not keep_special))

    def token_bytes(self, token: int) -> bytes:
        """One token's exact bytes, which may be only part of a character."""
        piece: str = self._core.id_to_token(token) or ""
        if token in self._added:
            return piece.encode()
        if self._byte_of:
            return bytes(self._byte_of[letter] for letter in piece)
        if raw := re.fullmatch(r"<0x([0-9A-F]{2})>", piece):
            return bytes.fromhex(raw[1])
        return piece.replace("\N{LOWER ONE EIGHTH BLOCK}", " ").encode()

    def token_text(self, token: int) -> str:
        raw = self.token_bytes(token)
        try:
            return raw.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)
