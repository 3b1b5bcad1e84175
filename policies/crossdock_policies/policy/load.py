"""Reads a policy file, and reports every problem in it at once with its place."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from crossdock_policies.encoding import decode_text
from crossdock_policies.policy.ambiguous_needs import ambiguous_needs_errors
from crossdock_policies.policy.document import Document, UnreadableError
from crossdock_policies.policy.durations import format_duration
from crossdock_policies.policy.findings import Finding, schema_findings
from crossdock_policies.policy.oversights import oversights
from crossdock_policies.policy.references import plugin_errors, reference_errors, repeat_errors
from crossdock_policies.policy.schema import Policy

MAX_POLICY_BYTES = 1024 * 1024

# With every entry commented out these mean "none". An empty `tenants` must not: it opens the door.
_MAY_BE_BLANK = ("aliases", "classify", "signals", "affinity", "plugins")
_CONTROL_CHARACTER = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ud800-\udfff]")
# What a copy from a web page or a chat message leaves behind.
_PASTED_SPACES = str.maketrans({"\u00a0": " ", "\u202f": " ", "\u200b": None})


@dataclass(frozen=True, slots=True, order=True)
class PolicyProblem:
    """An error or a warning, with its line and column in the file."""

    source: str
    line: int
    column: int
    message: str

    def __str__(self) -> str:
        return f"{self.source}:{self.line}:{self.column}: {self.message}"


class PolicyError(ValueError):
    """A policy is invalid. `problems` lists every cause."""

    def __init__(self, problems: list[PolicyProblem]) -> None:
        super().__init__("\n".join(map(str, problems)))
        self.problems = problems


def decode_policy(data: bytes, source: str) -> str:
    _check_size(len(data), source)
    try:
        return decode_text(data)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise PolicyError(
            [PolicyProblem(source, line, 1, "not text; save the file as UTF-8")]
        ) from None


def load_policy(text: str | bytes, source: str) -> Policy:
    return _load(text, source)[0]


def load_stored_policy(text: str, source: str) -> Policy:
    """For a policy that was accepted once. Its plug-ins may have been uninstalled since."""
    return _load(text, source, check_plugins=False)[0]


def policy_data(text: str) -> dict[str, Any]:
    """Returns a valid policy's values as they were written, with YAML anchors resolved."""
    return _sections(Document(_tidied(text)).root.plain())


def policy_warnings(text: str | bytes, source: str) -> list[PolicyProblem]:
    """Returns what is valid but probably not meant. An invalid policy gives no warnings."""
    try:
        policy, document = _load(text, source)
    except PolicyError:
        return []
    return sorted(_located(oversights(policy), document, source))


def json_schema() -> dict[str, Any]:
    """Returns the JSON Schema that editors use to check a policy file."""
    schema = Policy.model_json_schema()
    lanes = schema["$defs"]["Lanes"]
    del lanes["required"]
    lanes["minProperties"] = 1
    for section in (schema, *schema["$defs"].values()):
        for key in section["properties"].values():
            key.pop("title", None)
            if key.get("type") == "string" and isinstance(key.get("default"), float):
                key["default"] = format_duration(key["default"])
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}


def _sections(data: dict[str, Any]) -> dict[str, Any]:
    return {
        key: value
        for key, value in data.items()
        # Keys that start with x- are a place to keep YAML anchors, as in Compose files.
        if not key.startswith("x-") and not (value is None and key in _MAY_BE_BLANK)
    }


def _load(text: str | bytes, source: str, check_plugins: bool = True) -> tuple[Policy, Document]:
    text = decode_policy(text, source) if isinstance(text, bytes) else text
    _check_size(len(text), source)
    try:
        document = Document(_tidied(text))
    except UnreadableError as error:
        raise PolicyError([PolicyProblem(source, *error.position, str(error))]) from None
    data = document.root.plain()
    findings: list[Finding] = []
    if isinstance(data, dict):
        data = _sections(data)
        findings += reference_errors(data)
        if check_plugins:
            findings += plugin_errors(data)
        if not data.get("tenants"):
            data.pop("tenants", None)  # reported above, with the reason
    policy = None
    try:
        policy = Policy.model_validate(data)
        findings += [*repeat_errors(policy), *ambiguous_needs_errors(policy)]
    except ValidationError as error:
        findings += schema_findings(error)
    problems = _located(findings, document, source)
    problems += [PolicyProblem(source, *position, cause) for position, cause in document.errors]
    if problems or policy is None:
        raise PolicyError(sorted(set(problems)))
    return policy, document


def _check_size(size: int, source: str) -> None:
    if size > MAX_POLICY_BYTES:
        raise PolicyError([PolicyProblem(source, 1, 1, "the policy is over the limit of 1 MiB")])


def _tidied(text: str) -> str:
    text = re.sub(r"\r\n?", "\n", text).translate(_PASTED_SPACES).removesuffix("\x1a")
    if found := _CONTROL_CHARACTER.search(text):
        before = text[: found.start()]
        position = (before.count("\n") + 1, len(before) - before.rfind("\n"))
        raise UnreadableError(position, f"control character {found[0]!r}; is this a text file?")
    text = re.sub(r"\A```\w*$|^```\s*\Z", "", text, flags=re.MULTILINE)  # a Markdown fence
    return "\n".join(line.rstrip(" \t") for line in text.split("\n"))


def _located(findings: Iterable[Finding], document: Document, source: str) -> list[PolicyProblem]:
    return [
        PolicyProblem(source, *document.root.locate(path, key=at_key), message)
        for path, message, at_key in findings
    ]
