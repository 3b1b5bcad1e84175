"""The `max_concurrency` that an operator would give a pool, knowing its work and its goal."""

from collections.abc import Sequence

from crossdock_policies.policy.schema import Profile
from crossdock_policies.sim.traces import TraceCall

_MARGIN = 0.85
"""The share of the goal and of the KV cache to plan on, since each endpoint's mix varies."""
_MAX_SLOTS = 512


def slots_for(profile: Profile, work: Sequence[TraceCall], token_goal: float | None) -> int:
    """The most slots that fit the KV cache and keep the time per token within the goal."""
    # A call is on the endpoint for as long as it decodes, so long answers count for more.
    generated = sum(call.output_tokens for call in work) or 1
    prompt = sum(call.prompt_tokens * call.output_tokens for call in work) / generated
    output = sum(call.output_tokens**2 for call in work) / generated
    slots = _MARGIN * profile.cache_tokens / max(1.0, prompt + output)
    if token_goal is not None:
        prefill_seconds = (
            sum(call.prompt_tokens for call in work) / profile.prefill_tokens_per_second
        )
        decoding = profile.sequence_ms / 1e3 + profile.context_ms * (prompt + output / 2) / 1e6
        spare = _MARGIN * token_goal - profile.step_ms / 1e3
        slots = min(slots, spare / max(1e-9, decoding + prefill_seconds / generated))
    return max(1, min(_MAX_SLOTS, int(slots)))
