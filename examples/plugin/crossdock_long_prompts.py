"""Keeps long prompts on the pools that have room for them, and short prompts out of their way.

pools:
  big: {features: [long-context], ...}
plugins:
  - name: long-prompts
    options: {tokens: 8000, tag: long-context}
"""

from collections.abc import Mapping

from crossdock_policies.plugins import Candidate, Request


class LongPrompts:
    def __init__(self, options: Mapping[str, str]) -> None:
        self._tokens = int(options.get("tokens", "8000"))
        self._tag = options.get("tag", "long-context")

    def allows(self, request: Request, endpoint: Candidate) -> bool:
        return request.prompt_tokens < self._tokens or self._tag in endpoint.features

    def score(self, request: Request, endpoint: Candidate) -> float:
        return 0.0 if self._tag in endpoint.features else 1.0
