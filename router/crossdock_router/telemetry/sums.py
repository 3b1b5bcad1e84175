"""What work used, summed by account: the entries of the ledger, the metrics and the timeline."""

from typing import NamedTuple

import msgspec

Labels = tuple[tuple[str, str], ...]


class Account(NamedTuple):
    """`kind` is work, reread, preempted or failed, or "uptime" for what a pool cost in all."""

    kind: str
    pool: str
    device: str = ""
    model: str = ""
    lane: str = ""
    via: str = ""
    tenant: str = ""
    job: str = ""
    labels: Labels = ()


class Sums(msgspec.Struct, array_like=True, gc=False):
    """Stored by position, so new fields go last."""

    requests: float = 0
    prompt_tokens: float = 0
    completion_tokens: float = 0
    slot_seconds: float = 0
    usd: float = 0
    unpriced: float = 0  # what `usd` leaves out: attempts, or for uptime, endpoint-seconds
    queue_seconds: float = 0
    first_token_seconds: float = 0
    streams: float = 0
    first_token_squares: float = 0
    attempts: float = 0  # unlike `requests`, each of those that wrote one answer
    errors: float = 0
    paced: float = 0  # attempts whose time for each output token is known
    output_token_seconds: float = 0
    output_token_squares: float = 0
    kept_tokens: float = 0  # the output that resumes went on from

    @property
    def tokens(self) -> float:
        return self.prompt_tokens + self.completion_tokens

    def add(self, other: "Sums") -> None:
        for name in self.__struct_fields__:
            setattr(self, name, getattr(self, name) + getattr(other, name))
