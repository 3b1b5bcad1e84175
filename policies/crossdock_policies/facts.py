"""All that classification may know about a request."""

from collections.abc import Mapping
from typing import Literal

import msgspec


class Facts(msgspec.Struct, kw_only=True, frozen=True, gc=False):
    """The properties of a request that the policy's rules and signals read."""

    model: str
    """The name after aliases."""
    path: str = ""
    tenant: str = ""
    labels: Mapping[str, str] = {}
    headers: Mapping[str, str] = {}
    """The headers, with lower-case names and without the API key."""
    stream: bool = False
    service_tier: str = ""
    prompt_tokens: int = 0
    max_tokens: int | None = None
    deadline_seconds: float | None = None
    lane_hint: Literal["interactive", "batch"] | None = None
    eval_hint: bool = False
    scoring: bool = False
    """The request scores its prompt: it has `echo`, `logprobs` and at most one new token."""
    background: bool = False
    job: bool = False
