"""A rule's `when`: a CEL condition over a request's facts."""

import math
import re
from typing import Any

from cel_expr_python import cel
from cel_expr_python.ext import ext_strings

from crossdock_policies.facts import Facts
from crossdock_policies.policy.reads import MAPS, NUMBERS, parts, reads_of
from crossdock_policies.suggest import suggest

_VARIABLES = {
    **dict.fromkeys(("tenant", "model", "path"), cel.Type.STRING),
    **dict.fromkeys(MAPS, cel.Type.Map(cel.Type.STRING, cel.Type.STRING)),
    "stream": cel.Type.BOOL,
    "service_tier": cel.Type.STRING,
    **dict.fromkeys(NUMBERS, cel.Type.INT),
}
_ENVIRONMENT = cel.NewEnv(variables=_VARIABLES, extensions=[ext_strings.ExtStrings()])
_LONGEST = 10_000
_LARGEST_INT = 2**62
SECRET_HEADER = re.compile("auth|cookie|credential|jwt|key|pass|secret|session|signature|token")
"""Headers with such names are never stored."""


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
        self.reads = set(reads_of(self._expression.serialize()))
        self.header_names: set[str] = parts(self.reads, "headers")
        for name in self.header_names:
            if name != name.lower():
                raise ValueError(f"header names are lower-case here; write {name.lower()!r}")
        for pattern in parts(self.reads, "matches"):
            # CEL compiles a pattern only when it runs, where an error would mean "no match".
            outcome = _ENVIRONMENT.compile("''.matches(path)").eval(data={"path": pattern}).value()
            if not isinstance(outcome, bool):
                raise ValueError(str(outcome).removeprefix("INVALID_ARGUMENT: "))

    def evaluate(self, variables: cel.Activation) -> bool | str:
        """True, False, or why the condition cannot be evaluated. Only `is True` is a match."""
        try:
            outcome = self._expression.eval(variables).value()
        except (RuntimeError, ValueError, TypeError) as error:  # such as text that is not UTF-8
            return str(error)
        return outcome if isinstance(outcome, bool) else str(outcome)


def variables_of(facts: Facts) -> cel.Activation:
    """What conditions see. A number that the caller left out is absent, so it matches nothing."""
    variables: dict[str, Any] = {
        "tenant": facts.tenant,
        "model": facts.model,
        "path": facts.path,
        "labels": dict(facts.labels),
        "headers": dict(facts.headers),
        "stream": facts.stream,
        "service_tier": facts.service_tier,
    }
    for name in NUMBERS:
        number = getattr(facts, name)
        if number is not None:
            variables[name] = math.ceil(max(-_LARGEST_INT, min(number, _LARGEST_INT)))
    return _ENVIRONMENT.Activation(variables)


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
