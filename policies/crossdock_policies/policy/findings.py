"""Turns pydantic's errors into causes that the file's author can act on."""

import typing
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from pydantic import BaseModel, ValidationError

from crossdock_policies.policy.document import Path
from crossdock_policies.policy.schema import Policy
from crossdock_policies.suggest import suggest

_EXPECTED = {
    "bool": "true or false",
    "dict": "a section of `key: value` lines",
    "model": "a section of `key: value` lines",
    "float": "a number",
    "finite": "a number",
    "int": "a whole number",
    "list": "a list",
    "string": "one value",
}


class Finding(NamedTuple):
    """An error or a warning, with the path of the key that it is about."""

    path: Path
    message: str
    at_key: bool = False


def schema_findings(error: ValidationError) -> Iterator[Finding]:
    errors = error.errors()
    unknown = [_finding(detail) for detail in errors if detail["type"] == "extra_forbidden"]
    yield from unknown
    for detail in errors:
        path = detail["loc"]
        misspelt = detail["type"] == "missing" and any(
            typo.path[:-1] == path[:-1] and typo.message.endswith(f"mean {path[-1]!r}?")
            for typo in unknown
        )
        if detail["type"] != "extra_forbidden" and not misspelt:
            yield _finding(detail)


def describe_path(path: Path) -> str:
    return "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path)[1:]


def _finding(detail: Mapping[str, Any]) -> Finding:
    path, kind, given = detail["loc"], detail["type"], detail["input"]
    inside = f" in {describe_path(path[:-1])}" if len(path) > 1 else ""
    if kind == "extra_forbidden":
        help_text = suggest(str(path[-1]), _keys_at(path[:-1]))
        return Finding(path, f"unknown key {path[-1]!r}{inside}; {help_text}", at_key=True)
    if kind == "missing":
        return Finding(path, f"missing key {path[-1]!r}{inside}")
    if kind == "value_error":
        cause = str(detail["ctx"]["error"])
    elif given is None:
        cause = "has no value"
    elif kind == "literal_error":
        cause = f"expected {detail['ctx']['expected']}, not {_shown(given)}"
    elif kind in ("too_short", "string_too_short"):
        cause = "must not be empty"
    elif kind.split("_")[0] in _EXPECTED:
        # A tenant given as plain text is probably its key, which must stay out of logs.
        found = (
            ""
            if path[:1] == ("tenants",) and (len(path) < 3 or path[2] == "keys")
            else f", not {_shown(given)}"
        )
        cause = f"expected {_EXPECTED[kind.split('_')[0]]}{found}"
    else:
        cause = detail["msg"].replace("Input should", "must")
    at_key = path[-1:] == ("[key]",)
    path = path[:-1] if at_key else path
    return Finding(path, f"{describe_path(path) or 'the policy'}: {cause}", at_key)


def _shown(value: object) -> str:
    if isinstance(value, dict):
        return "a section"
    return "a list" if isinstance(value, list) else repr(str(value)[:60])


def _keys_at(path: Path) -> list[str]:
    section: type[BaseModel] = Policy
    steps = iter(path)
    for step in steps:
        annotation = section.model_fields[str(step)].annotation
        if typing.get_origin(annotation) in (dict, list):
            next(steps, None)  # a name or an index
        options = (annotation, *typing.get_args(annotation))
        section = next(o for o in options if isinstance(o, type) and issubclass(o, BaseModel))
    return list(section.model_fields)
