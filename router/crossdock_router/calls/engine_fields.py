"""Fields that steer an engine's scheduling or connections. They belong to the router."""

from typing import Any

from crossdock_backends.dialects import Dialect
from crossdock_router.calls.bodies import Body

_TRANSFER_FIELDS = ("kv_transfer_params", "ec_transfer_params")
_ROUTERS_OWN = (
    # These make vLLM, or SGLang, connect to another host or take a prompt that nobody has counted.
    *_TRANSFER_FIELDS,
    *("bootstrap_host", "bootstrap_port", "bootstrap_room"),
    # This would hide an answer's tokens until after its caller has hung up.
    "stream_interval",
)
_MAX_PRIORITY = 2**31 - 1
WITHOUT_THINKING = {
    # Qwen's templates read the first switch, and DeepSeek's and Granite's the second.
    "chat_template_kwargs": {"enable_thinking": False, "thinking": False},
    # Models that always think, such as gpt-oss, refuse the effort `none`.
    "reasoning_effort": None,
}
"""The edits that turn thinking off, where the model can do without it."""


def edits_of_callers_fields(body: Body) -> dict[str, Any]:
    """Returns the edits that remove what a caller may not set. None removes a field."""
    edits: dict[str, Any] = {name: None for name in _ROUTERS_OWN if getattr(body, name) is not None}
    # vLLM merges these into the same dictionary as the transfer fields.
    extra = body.vllm_xargs
    if isinstance(extra, dict) and not extra.keys().isdisjoint(_TRANSFER_FIELDS):
        edits["vllm_xargs"] = {k: v for k, v in extra.items() if k not in _TRANSFER_FIELDS}
    return edits


def priority_to_send(
    asked: object, lane: str, priorities: dict[str, int], dialect: Dialect
) -> int | None:
    """Returns the lane's priority, or the caller's if that would run later. None sends none."""
    ours = priorities.get(lane)
    if type(asked) is not int:
        return ours
    asked = max(-_MAX_PRIORITY, min(asked, _MAX_PRIORITY))
    if ours is None:
        return asked if dialect.runs_low_priority_first and asked > 0 else None
    return max(ours, asked) if priorities["interactive"] < priorities["batch"] else min(ours, asked)
