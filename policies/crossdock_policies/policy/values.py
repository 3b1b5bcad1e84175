"""The policy file's scalar types. Each reads text, so YAML never guesses a value's type."""

import json
import re
from decimal import Decimal
from typing import Annotated, Literal, NamedTuple
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, WithJsonSchema

from crossdock_policies.policy.durations import parse_duration

_URL_SCHEMES = ("http", "https", "dns+http", "dns+https", "k8s+http", "k8s+https")
_ROUTERS_HEADERS = frozenset(
    {"host", "connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade", "expect"}
    | {"accept-encoding", "user-agent", "x-request-id", "traceparent", "tracestate"}
)
_CALLERS_FIELDS = frozenset(
    {"model", "messages", "prompt", "input", "stream", "stream_options", "n", "stop", "cache_salt"}
    | {"max_tokens", "max_completion_tokens", "max_output_tokens", "tools", "return_token_ids"}
)
_LABEL = r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?"
_SERVICE = re.compile(rf"{_LABEL}(\.{_LABEL}(\.svc(\.{_LABEL})*)?)?(:[0-9]+)?")
_JSON_SCALAR = re.compile(r'-?(0|[1-9][0-9]{0,17})(\.[0-9]+)?|"[^"\\]*"')


def _duration(value: object) -> object:
    return parse_duration(value) if isinstance(value, str) else value


def _count(value: object) -> object:
    if not isinstance(value, str):
        return value
    text = value.strip()
    if re.fullmatch(r"[1-9][0-9]{0,2}([, ][0-9]{3})+", text):
        return re.sub("[, ]", "", text)
    if re.fullmatch(r"[0-9]{1,9}(\.[0-9]{1,9})?[eE]\+?[0-9]{1,2}", text):
        return Decimal(text)
    if re.fullmatch(r"[0-9]{1,3}(\.[0-9]{3})+", text):
        raise ValueError(f"{text!r} is ambiguous; write a whole number with no dots")
    return text


def _number(value: object) -> object:
    if isinstance(value, str) and "," in value:
        raise ValueError(f"{value!r} is ambiguous; write a decimal point and no commas, as in 2.70")
    return value


def _dollars(value: object) -> object:
    return _number(value.strip().removeprefix("$") if isinstance(value, str) else value)


def _url(text: str) -> str:
    if "@" in text:  # the text is left out of the message, which goes to logs
        raise ValueError("a URL must not hold credentials; name a variable in `key_env` instead")
    if "?" in text or "#" in text:
        raise ValueError("a URL must not have a query or a fragment")
    if "://" not in text:
        raise ValueError(f"{text!r} is not a URL; write one such as http://{text or 'host:8000'}")
    if re.search(r"[^!-~]", text) or text.count("://") > 1:
        raise ValueError(f"{text!r} is not one URL; write a list, as in [http://a, http://b]")
    try:
        parts = urlsplit(text)
        port = parts.port
    except ValueError as error:
        raise ValueError(f"{text!r} is not a URL: {error}") from None
    if parts.scheme not in _URL_SCHEMES:
        raise ValueError(f"{text!r} must start with http://, https://, dns+http:// or k8s+http://")
    if not parts.hostname or port == 0:
        raise ValueError(f"{text!r} needs a host, and a port other than 0")
    if parts.scheme.startswith("k8s+") and not _SERVICE.fullmatch(parts.netloc.lower()):
        raise ValueError(f"{text!r} must name a Service, as in k8s+http://SERVICE.NAMESPACE:8000")
    # After another version, as in /v2/v1, the /v1 must stay, or that version would take its place.
    path = re.sub(r"(?<!/v[0-9])/v1$", "", parts.path.rstrip("/"))
    return f"{parts.scheme}://{parts.netloc.lower()}{path}"


def _webhook_url(text: str) -> str:
    # The URL is not repeated, since its path may be a secret.
    if not re.fullmatch(r"https?://[^/?#@\s]+([/?][!-~]*)?", text) or not urlsplit(text).hostname:
        raise ValueError("expected an http:// or https:// URL with no login in it")
    return text


class Service(NamedTuple):
    """A Kubernetes Service. An empty namespace is the router's own."""

    name: str
    namespace: str


def service_of(url: str) -> Service:
    """Returns the Service that a `k8s+` URL names."""
    name, namespace, *_ = f"{urlsplit(url).hostname}.".split(".")
    return Service(name, namespace)


def is_discovered(url: str) -> bool:
    """Whether the URL stands for any number of endpoints, which the router looks up."""
    return url.startswith(("dns+", "k8s+"))


def _matching(pattern: str, rule: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(rule.format(repr(text[:80])))
        return text

    return AfterValidator(check)


def _duration_or_off(value: object) -> object:
    if str(value).lower() in ("off", "false", "no"):
        return "off"
    seconds = _duration(value)
    if not (isinstance(seconds, int | float) and 0 < seconds <= 10 * 365 * 86400):
        raise ValueError("expected a time such as 24h, up to ten years, or off")
    return float(seconds)


def read_share(value: object) -> float:
    text = str(_number(value)).strip()
    try:
        share = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        share = -1.0
    # A bare 1 could mean 1% or all.
    if not 0 <= share <= 1 or (share == 1 and not text.endswith("%")):
        raise ValueError(f"{text[:40]!r} is not a share; write one from 0% to 100%, such as 5%")
    return share


def _model_names(value: object) -> object:
    """A list of names is a map of each to itself. Its entries may be maps too."""
    entries = _one_or_many(value)
    if not isinstance(entries, list):
        return entries
    names: dict[object, object] = {}
    for entry in entries:
        if not isinstance(entry, str | dict):
            raise ValueError("expected names, or a map from our name to the engine's")
        names |= entry if isinstance(entry, dict) else {entry: entry}
    return names


def _one_or_many(value: object) -> object:
    if not isinstance(value, str):
        return value
    if "," in value:
        raise ValueError("write a list in brackets, as in [a, b]")
    return [value]


def _header_name(name: str) -> str:
    if not re.fullmatch(r"[a-z0-9][a-z0-9_.-]{0,127}", name):
        raise ValueError(f"{name[:80]!r} is not the name of an HTTP header")
    if name in ("authorization", "x-api-key"):
        raise ValueError(f"{name} holds a secret; name a variable in `key_env` instead")
    if name in _ROUTERS_HEADERS or name.startswith(("content-", "proxy-")):
        raise ValueError(f"the router sets the header {name} itself")
    return name


def _body_field(name: str) -> str:
    if name in _CALLERS_FIELDS:
        raise ValueError(f"a pool cannot set {name}, since the router relies on the caller's")
    return name


def _json_value(value: object) -> object:
    """A policy's scalars are all text, so those that spell a JSON scalar are read as one."""
    if isinstance(value, dict):
        return {key: _json_value(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_json_value, value))
    if isinstance(value, str) and value.lower() in ("true", "false"):
        return value.lower() == "true"
    return json.loads(value) if isinstance(value, str) and _JSON_SCALAR.fullmatch(value) else value


OneOrMany = BeforeValidator(_one_or_many)
LowerCase = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)

Duration = Annotated[
    float,
    Field(gt=0, allow_inf_nan=False),
    BeforeValidator(_duration),
    WithJsonSchema({"type": "string", "pattern": r"^([0-9.]+ *[A-Za-z]+ *)+$"}),
]
DurationOrOff = Annotated[
    float | Literal["off"],
    PlainValidator(_duration_or_off),
    WithJsonSchema({"anyOf": [{"type": "string"}, {"const": False}]}),
]
Count = Annotated[int, Field(ge=0, le=10**15), BeforeValidator(_count)]
PositiveCount = Annotated[int, Field(ge=1, le=10**15), BeforeValidator(_count)]
Number = Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(_number)]
PositiveNumber = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(_number)]
Dollars = Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(_dollars)]
Text = Annotated[str, Field(min_length=1)]
Share = Annotated[
    float,
    BeforeValidator(read_share),
    WithJsonSchema({"anyOf": [{"type": "string"}, {"type": "number"}]}),
]
ModelNames = Annotated[
    dict[Text, Text],
    Field(min_length=1),
    BeforeValidator(_model_names, json_schema_input_type=list[Text] | dict[Text, Text]),
]
Url = Annotated[str, AfterValidator(_url)]
WebhookUrl = Annotated[str, AfterValidator(_webhook_url)]

# Names travel in HTTP headers, metric labels and storage keys.
Name = Annotated[
    str,
    _matching(
        r"[A-Za-z0-9][A-Za-z0-9._@-]{0,63}",
        "{} is not a usable name; use up to 64 ASCII letters, digits, '.', '_', '@' and '-'",
    ),
]
Word = Annotated[
    str, _matching(r"[a-z0-9]([a-z0-9 ._-]{0,62}[a-z0-9])?", "{} is not a word such as gpu or tpu")
]
ObjectName = Annotated[
    str,
    _matching(
        rf"(?=.{{,253}}$){_LABEL}(\.{_LABEL})*",
        "{} is not a Kubernetes name; use lower-case letters, digits, '-' and '.'",
    ),
]
RuleName = Annotated[
    str,
    _matching(
        r"[ -~]{1,100}",
        "{} cannot be sent in an HTTP header; use 1 to 100 printable ASCII characters",
    ),
]
Feature = Annotated[
    str, _matching(r"\w[\w.:/-]*", "{} is not a feature; write one word, such as fp4")
]
FeatureChange = Annotated[
    str, _matching(r"-?\w[\w.:/-]*", "{} is not a feature; write a word such as fp4 or -logprobs")
]
HeaderName = Annotated[str, AfterValidator(_header_name), LowerCase]
HeaderValue = Annotated[
    str, _matching(r"[ -~]{1,1024}", "a header's value is 1 to 1,024 printable ASCII characters")
]
BodyField = Annotated[str, AfterValidator(_body_field)]
JsonValue = Annotated[object, BeforeValidator(_json_value)]
# These two never repeat the value: a mistake here is often the key itself.
VariableName = Annotated[
    str,
    _matching(
        r"[A-Za-z_][A-Za-z0-9_]*",
        "expected the name of an environment variable, such as SEARCH_KEY, with no `$`",
    ),
]
Sha256 = Annotated[
    str, _matching(r"[0-9a-f]{64}", "expected the 64 hex digits of the key's SHA-256"), LowerCase
]
