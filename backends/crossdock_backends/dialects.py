"""The table of what differs between engines. A new vendor needs only a new row."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

_GENERATE = frozenset({"chat", "completions"})
_ROUTES = _GENERATE | {"embeddings", "responses"}
_SAMPLES = frozenset({"logprobs", "n"})
_SCORING = frozenset({"token_ids", "echo", "prompt_logprobs"})
_OPENAI_SAMPLING = frozenset({"presence_penalty", "frequency_penalty", "logit_bias", "seed"})
_SAMPLING = _OPENAI_SAMPLING | {"repetition_penalty", "min_p", "min_tokens"}
_STRUCTURE = frozenset({"tools", "tool_choice", "json_schema"})
_UTILITIES = frozenset({"rerank", "tokenize"})

# Far apart, because SGLang preempts only at a gap above 10.
_PRIORITIES = {
    "low_first": {"interactive": 0, "batch": 100},
    "high_first": {"interactive": 100, "batch": 0},
}

TOKEN_API, PLAIN_CHAT = "token_api", "plain_chat"
"""Features that only a probe grants. PLAIN_CHAT means that chat without tools uses no parser."""

DEFAULT_VERSION = "default"
"""vLLM's weight version until someone sets another."""

_NUMBER = r"(\d+\.?\d*(?:e\+?\d+)?)"

MERGED_TOKENS = 8
"""Tokens per chunk when no caller reads the stream. A preemption loses half of a chunk."""


@dataclass(frozen=True)
class Dialect:
    """The features, routes and metrics of one kind of engine."""

    features: frozenset[str]
    # Features that the engine ignores or refuses when it runs on a TPU.
    lacks_on_tpu: frozenset[str] = frozenset()
    # How to call a LoRA adapter.
    adapter_name: str = "{adapter}"
    # Where /tokenize takes its text.
    tokenize_field: str = "prompt"
    # Without a health route, an answer from /v1/models counts as health.
    health_path: str | None = "/health"
    # The health route's timeout, for an engine whose health route waits for the model.
    slow_health_seconds: float | None = None
    # The order of `priority` values. It is off if the engine needs a flag to accept the field.
    priority: str = "off"
    # Whether a higher `priority` surely runs later, even if the pool does not give the order.
    runs_low_priority_first: bool = False
    # For an engine that takes no `cache_salt`: the field that turns its prefix cache off if false.
    cache_switch: str | None = None
    # The engine's gauges for running requests, waiting requests and KV cache use.
    gauges: tuple[str, ...] = ()
    # Patterns for a line of its metrics, best first. Their numbers multiply to tokens of KV cache.
    cache_size: tuple[str, ...] = ()
    # With the feature `resume` it continues a partial answer from its text. With this, it also
    # reports token ids and weight versions, takes `stream_interval`, and may have the token API.
    resumes_by_ids: bool = False
    # Whether it gives a request's `chat_template_kwargs` to the model's chat template.
    takes_template_kwargs: bool = True
    # Whether a chat template may strip white space from the end of a partial answer.
    trims_answers: bool = False
    # Whether it closes the connection after a stream, though it has said that it would not.
    closes_after_stream: bool = False
    # Whether the usage of an unstreamed answer with several choices covers only one of them.
    counts_one_choice: bool = False
    # The flags without which it refuses tools. A probe shows whether it was started with them.
    tool_flags: str = ""

    def priorities(self, setting: str) -> dict[str, int]:
        """The `priority` to send for each lane under a pool's setting; empty to send none."""
        return _PRIORITIES.get(self.priority if setting == "auto" else setting, {})


DIALECTS = {
    "crossdock": Dialect(
        _GENERATE.union(_UTILITIES, _SAMPLES, _SCORING, _OPENAI_SAMPLING, _STRUCTURE)
        | {"embeddings", "tokenize_chat", "cache_salt", "resume", "repetition_penalty", "min_p"},
        priority="low_first",
        runs_low_priority_first=True,
        resumes_by_ids=True,
        gauges=(
            "crossdock_worker_requests_running",
            "crossdock_worker_requests_waiting",
            "crossdock_worker_kv_usage",
        ),
        cache_size=(rf"^crossdock_worker_cache_tokens {_NUMBER}",),
    ),
    "vllm": Dialect(
        _ROUTES.union(_UTILITIES, _SAMPLES, _SCORING, _SAMPLING, _STRUCTURE)
        | {"tokenize_chat", "cache_salt", "resume"},
        lacks_on_tpu=_SAMPLING,
        runs_low_priority_first=True,
        resumes_by_ids=True,
        trims_answers=True,
        tool_flags="--enable-auto-tool-choice and --tool-call-parser",
        gauges=(
            "vllm:num_requests_running",
            "vllm:num_requests_waiting",
            "vllm:kv_cache_usage_perc",
        ),
        cache_size=(
            r'^vllm:cache_config_info.*[{,]kv_cache_size_tokens="(\d+)"',
            # Older versions have only this, which is wrong for hybrid models.
            r'^vllm:cache_config_info(?=.*[{,]block_size="(\d+)").*[{,]num_gpu_blocks="(\d+)"',
        ),
    ),
    "sglang": Dialect(
        _ROUTES.union(_UTILITIES, _SAMPLES, _SCORING, _SAMPLING, _STRUCTURE)
        | {"cache_salt", "resume"},
        # The adapter's bare name silently selects the base model.
        adapter_name="{base}:{adapter}",
        # Its /health can pass while generation is stuck.
        health_path="/health_generate",
        slow_health_seconds=25.0,
        gauges=("sglang:num_running_reqs", "sglang:num_queue_reqs", "sglang:token_usage"),
        cache_size=(rf"^sglang:max_total_num_tokens(?:\{{.*\}})? {_NUMBER}",),
    ),
    "llamacpp": Dialect(
        _ROUTES.union(_UTILITIES, _SAMPLES, _OPENAI_SAMPLING, _STRUCTURE)
        | {"min_p", "token_ids", "resume"},
        tokenize_field="content",
        cache_switch="cache_prompt",
        gauges=("llamacpp:requests_processing", "llamacpp:requests_deferred"),
        closes_after_stream=True,
        counts_one_choice=True,
    ),
    "transformers": Dialect(
        _GENERATE | {"responses", "tools", "frequency_penalty", "logit_bias", "seed"},
        takes_template_kwargs=False,
    ),
    # This stands for any API, so the policy must say which sampling fields the API ignores.
    "openai": Dialect(
        _ROUTES | _SAMPLES | _SAMPLING | _STRUCTURE, health_path=None, takes_template_kwargs=False
    ),
}

ENGINE_FEATURES = frozenset[str]().union(*(dialect.features for dialect in DIALECTS.values()))
"""The features that a dialect can bring. Any other is a tag that only the policy gives."""

if TYPE_CHECKING:
    EngineName = str
else:
    EngineName = Literal[tuple(DIALECTS)]


def features_of(engine: str, accelerator: str, changes: Sequence[str]) -> frozenset[str]:
    dialect = DIALECTS[engine]
    lacking = dialect.lacks_on_tpu if accelerator.startswith("tpu") else frozenset()
    return with_changes(dialect.features - lacking, changes)


def can_separate_caches(engine: str, features: frozenset[str]) -> bool:
    """Whether the router can keep one tenant from hitting another's cached prefixes."""
    return "cache_salt" in features or DIALECTS[engine].cache_switch is not None


def with_changes(features: frozenset[str], changes: Sequence[str]) -> frozenset[str]:
    """Applies a pool's `features`, where `-name` removes one."""
    added = {name for name in changes if not name.startswith("-")}
    return (features | added) - {name[1:] for name in changes if name.startswith("-")}
