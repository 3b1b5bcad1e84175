"""A rule's `when`: a CEL condition over a request's facts."""

import math
import re
from collections.abc import Iterable
from typing import Any

from cel_expr_python import cel
from cel_expr_python.ext import ext_strings

from crossdock_policies.facts import Facts
from crossdock_policies.suggest import suggest

_MAPS = ("labels", "headers")
_NUMBERS = ("prompt_tokens", "max_tokens", "deadline_seconds")
_VARIABLES = {
    **dict.fromkeys(("tenant", "model", "path"), cel.Type.STRING),
    **dict.fromkeys(_MAPS, cel.Type.Map(cel.Type.STRING, cel.Type.STRING)),
    "stream": cel.Type.BOOL,
    "service_tier": cel.Type.STRING,
    **dict.fromkeys(_NUMBERS, cel.Type.INT),
}
_ENVIRONMENT = cel.NewEnv(variables=_VARIABLES, extensions=[ext_strings.ExtStrings()])
_LONGEST = 10_000
_LARGEST_INT = 2**62
SECRET_HEADER = re.compile("auth|cookie|credential|jwt|key|pass|secret|session|signature|token")
"""Headers with such names are never stored."""

_COMMENT_OR_STRING = re.compile(
    r"""//[^\n]*|(?<!\w)[rR]("{3}|'{3}|["']).*?\1|("{3}|'{3}|["'])(?:\\.|.)*?\2""", re.DOTALL
)
# These read a condition in which each string literal is "N", where N is its number.
_HEADER_USE = re.compile(
    r'(?:(?<![+.])"(\d+)" in )?\bheaders\b(?:\.(\w++)(?!\()|\["(\d+)"\])?',
)
_PATTERN = re.compile(r'\bmatches\((?:[^()]*,)?"(\d+)"\)')


class Condition:
    """Compiles `text`, or raises ValueError with the cause."""

    def __init__(self, text: str) -> None:
        if len(text) > _LONGEST:
            raise ValueError(f"the condition is longer than {_LONGEST:,} characters")
        try:
            self._expression = _ENVIRONMENT.compile(text)
        except RuntimeError as error:
            raise ValueError(_cause(str(error), text)) from None
        if self._expression.return_type() != cel.Type.BOOL:
            raise ValueError('the condition must be true or false, as in model == "llama"')
        code, literals = _without_literals(text)
        uses = [
            field or (literals[int(key or tested)] if key or tested else None)
            for tested, field, key in _HEADER_USE.findall(code)
        ]
        self.header_names = {name for name in uses if name is not None}
        self.reads_any_header = None in uses
        """It uses `headers` otherwise than by a name that is written out."""
        for name in self.header_names:
            if name != name.lower():
                raise ValueError(f"header names are lower-case here; write {name.lower()!r}")
        for pattern in (literals[int(number)] for number in _PATTERN.findall(code)):
            # CEL compiles a pattern only when it runs, where an error would mean "no match".
            outcome = _ENVIRONMENT.compile("''.matches(path)").eval(data={"path": pattern}).value()
            if not isinstance(outcome, bool):
                raise ValueError(str(outcome).removeprefix("INVALID_ARGUMENT: "))

    def evaluate(self, variables: dict[str, Any]) -> bool | str:
        """True, False, or why the condition cannot be evaluated. Only `is True` is a match."""
        try:
            outcome = self._expression.eval(data=variables).value()
        except (RuntimeError, ValueError, TypeError) as error:  # such as text that is not UTF-8
            return str(error)
        return outcome if isinstance(outcome, bool) else str(outcome)


class AnyOf:
    """Many conditions in one evaluation, which costs little more than one of them does."""

    def __init__(self, texts: Iterable[str]) -> None:
        try:
            self._expression = _ENVIRONMENT.compile(" || ".join(f"({text}\n)" for text in texts))
        except RuntimeError:  # together they pass one of CEL's limits, or there are none
            self._expression = _ENVIRONMENT.compile("true")

    def may_match(self, variables: dict[str, Any]) -> bool:
        """CEL's `||` is true if either side is, even where the other cannot be evaluated."""
        try:
            return self._expression.eval(data=variables).value() is True
        except (RuntimeError, ValueError, TypeError):
            return True


def variables_of(facts: Facts) -> dict[str, Any]:
    """What conditions see. A number that the caller left out is absent, so it matches nothing."""
    variables: dict[str, Any] = {
        "tenant": facts.tenant,
        "model": facts.model,
        "path": facts.path,
        "labels": facts.labels,
        "headers": facts.headers,
        "stream": facts.stream,
        "service_tier": facts.service_tier,
        "prompt_tokens": min(facts.prompt_tokens, _LARGEST_INT),
    }
    if facts.max_tokens is not None:
        variables["max_tokens"] = min(facts.max_tokens, _LARGEST_INT)
    if facts.deadline_seconds is not None:
        variables["deadline_seconds"] = math.ceil(min(facts.deadline_seconds, _LARGEST_INT))
    return variables


def _without_literals(text: str) -> tuple[str, list[str]]:
    """The code, with numbered strings and no comments or needless spaces, and the strings."""
    literals: list[str] = []

    def numbered(found: re.Match[str]) -> str:
        if found[0].startswith("//"):
            return " "
        literals.append(_ENVIRONMENT.compile(found[0]).eval().value())
        return f'"{len(literals) - 1}"'

    code = re.sub(r"\s*([^\w\s])\s*", r"\1", _COMMENT_OR_STRING.sub(numbered, text))
    return re.sub(r'"in\s+', '" in ', code), literals


def _cause(error: str, text: str) -> str:
    found = re.search(r"<input>:-?\d+:-?\d+: (.*)", error)
    cause = (found[1] if found else error).removesuffix(" [INVALID_ARGUMENT]")
    if re.search("[\u2018\u2019\u201c\u201d]", text):
        return "the condition has curly quotes; use straight ones"
    if unknown := re.match(r"undeclared reference to '([^']*)'", cause):
        name = unknown[1].split(".")[0]
        return f"unknown name {name!r} (text needs quotes); {suggest(name, _VARIABLES)}"
    if re.search(r"\s(and|or|not)\s", text):
        cause += "; CEL writes and, or and not as &&, || and !"
    return f"bad condition: {cause}"
