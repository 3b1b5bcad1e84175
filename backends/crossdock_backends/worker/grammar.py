"""Constrains an answer to a JSON schema or to tool calls, with llguidance."""

import json
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

from llguidance import LLMatcher, LLTokenizer
from llguidance.numpy import fill_next_token_bitmask

from crossdock_backends.worker.errors import RequestError
from crossdock_backends.worker.runner import Ints
from crossdock_backends.worker.tokenizer import Tokenizer
from crossdock_backends.worker.tool_calls import CLOSE, OPEN, before_arguments

Schema = dict[str, Any]

# With free white space, a small model can write nothing else until it reaches its limit.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Matcher:
    """The state of one answer in its grammar."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    def copy(self) -> "Matcher":
        return Matcher(self._matcher.deep_copy())

    def fill(self, masks: Ints, row: int) -> None:
        fill_next_token_bitmask(self._matcher, masks, row)

    def consume(self, token: int) -> None:
        self._matcher.consume_token(token)
        self.check()

    def check(self) -> None:
        if self._matcher.is_error():
            raise RequestError(
                f"The schema cannot be followed: {_cause(self._matcher.get_error())}"
            )


class Grammars:
    """The compiler of grammars for one tokenizer."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end_tokens: Iterable[int]) -> None:
        self._tokenizer, self._vocab_size = tokenizer, vocab_size
        self._end_tokens = sorted(end_tokens)

    @cached_property
    def _tokens(self) -> LLTokenizer:
        return LLTokenizer(self._tokenizer.as_json(), self._vocab_size, self._end_tokens or None)

    def check(self, schema: Schema, param: str) -> None:
        if error := LLMatcher.validate_grammar(f"start: {_json(schema)}"):
            raise RequestError(
                f"The schema in '{param}' cannot be compiled: {_cause(error)}", param=param
            )

    def matcher(
        self, answer: Schema | None, tools: Mapping[str, Schema], *, must_call: bool, several: bool
    ) -> Matcher:
        """A matcher for calls of `tools`. Unless `must_call`, it also allows `answer` or text."""
        rules = {} if answer is None else {"answer": _json(answer)}
        starts = [] if must_call or answer is None else ["answer"]
        if tools:
            opening, closing = map(self._marker, (OPEN, CLOSE))
            for number, (name, schema) in enumerate(tools.items()):
                rules[f"tool_{number}"] = f"{json.dumps(before_arguments(name))} {_json(schema)}"
            choices = " | ".join(f"tool_{number}" for number in range(len(tools)))
            rules["call"] = f'"\\n" ({choices}) "}}\\n" {closing}'
            rules["calls"] = f'call ("\\n" {opening} call)*' if several else "call"
            if must_call or answer is not None:
                starts.append(f"{opening} calls")
            else:
                rules["TEXT"] = r"/(.|\n)*/"
                # Text could spell a marker that is no added token, so the first one ends the text.
                preface = "preface[lazy]" if opening.startswith('"') else "preface"
                rules[preface] = f"TEXT {opening}"
                starts += ["TEXT", "preface calls"]
        lark = "".join(
            f"{name}: {rule}\n" for name, rule in {"start": " | ".join(starts), **rules}.items()
        )
        matcher = Matcher(LLMatcher(self._tokens, lark, log_level=0))
        matcher.check()
        return matcher

    def _marker(self, text: str) -> str:
        """The grammar for a marker. llguidance matches an added token only by its id."""
        tokens = self._tokenizer.encode(text, add_special_tokens=False)
        is_added = len(tokens) == 1 and self._tokens.is_special_token(tokens[0])
        return f"<[{tokens[0]}]>" if is_added else json.dumps(text)


def _json(schema: Schema) -> str:
    return f"%json {json.dumps(schema | {'x-guidance': _SPACING})}"


def _cause(error: str) -> str:
    return error.strip().partition("\n")[0][:300]
