"""The sizes of a model that decide its speed, from its name or its Hugging Face config.json."""

import json
import re
from typing import Annotated, Any, NamedTuple

import msgspec

from crossdock_policies.suggest import suggest

WEIGHT_BYTES = {"bf16": 2.0, "fp8": 1.0, "fp4": 0.5625}
"""FP4 has a byte of scale for every 16 weights."""

_Size = Annotated[int, msgspec.Meta(ge=1, le=10**7)]
_Count = Annotated[int, msgspec.Meta(ge=0, le=10**7)]
_SYNONYMS = {
    "num_local_experts": "num_experts",
    "n_routed_experts": "num_experts",
    "num_shared_experts": "n_shared_experts",
}
_NOT_MODELLED = (
    "hybrid_override_pattern",
    "state_size",
    "mamba_d_state",
    "block_configs",
    "compress_ratios",
)
_INTEGER_OR_OTHER = r"(?<![a-z0-9])(awq|gptq|gguf|bnb|nf4|int[2-8]|w[2-8]a\d+|[2-8]bit|q[2-8]_\w+)"
_WAY_OUT = (
    "which is not modelled. Measure an endpoint with `crossdock simulate --fit URL`, and give the "
    "result as the pool's profile, with the unquantised model as --model"
)


class ModelError(ValueError):
    """A model is unknown, malformed or does not fit its chips."""


class Model(NamedTuple):
    """The sizes of a transformer that decide its speed and its memory."""

    name: str
    precision: str
    layers: int
    width: int
    common_parameters: float
    """The parameters that every token is multiplied by."""
    embedding_parameters: float
    """The parameters that are only looked up."""
    expert_parameters: float
    expert_share: float
    """The share of the experts that one token uses."""
    cache_values: int
    """The number of values in one token's KV cache."""
    cache_heads: int
    """The most chips that can share one token's cache."""
    attention_width: int
    """The heads' total width, summed over the layers that see the whole context."""

    @property
    def parameters(self) -> float:
        return self.common_parameters + self.embedding_parameters + self.expert_parameters

    @property
    def active_parameters(self) -> float:
        return self.common_parameters + self.expert_parameters * self.expert_share


class _Config(msgspec.Struct, frozen=True):
    num_hidden_layers: _Size
    hidden_size: _Size
    num_attention_heads: _Size
    vocab_size: _Size
    num_key_value_heads: _Count = 0
    intermediate_size: _Count = 0
    head_dim: _Count = 0
    num_experts: _Count = 0
    num_experts_per_tok: _Count = 0
    moe_intermediate_size: _Count = 0
    n_shared_experts: _Count = 0
    shared_expert_intermediate_size: _Count = 0
    first_k_dense_replace: _Count = 0
    decoder_sparse_step: _Size = 1
    interleave_moe_layer_step: _Count = 0
    intermediate_size_mlp: _Count = 0
    kv_lora_rank: _Count = 0
    q_lora_rank: _Count = 0
    qk_nope_head_dim: _Count = 0
    qk_rope_head_dim: _Count = 0
    v_head_dim: _Count = 0
    tie_word_embeddings: bool = False
    layer_types: tuple[str, ...] = ()


_NAMED = {
    "llama-3.1-8b": _Config(32, 4096, 32, 128_256, 8, 14_336),
    "llama-3.3-70b": _Config(80, 8192, 64, 128_256, 8, 28_672),
    "llama-3.1-405b": _Config(126, 16_384, 128, 128_256, 8, 53_248),
    "qwen3-8b": _Config(36, 4096, 32, 151_936, 8, 12_288, 128),
    "qwen3-32b": _Config(64, 5120, 64, 151_936, 8, 25_600, 128),
    "qwen3-30b-a3b": _Config(48, 2048, 32, 151_936, 4, 6144, 128, 128, 8, 768),
    "qwen3-235b-a22b": _Config(94, 4096, 64, 151_936, 4, 12_288, 128, 128, 8, 1536),
    "qwen3-coder-480b-a35b": _Config(62, 6144, 96, 151_936, 8, 8192, 128, 160, 8, 2560),
    "mixtral-8x7b": _Config(32, 4096, 32, 32_000, 8, 14_336, 128, 8, 2),
}


def model_named(text: str) -> Model:
    """A built-in model, also by its Hub name, such as meta-llama/Llama-3.3-70B-Instruct."""
    written = text.strip().lower().rpartition("/")[2].removeprefix("meta-")
    name = re.sub(r"(-(instruct|thinking|v0\.1|\d{4}|bf16|fp8|(nv)?fp4))+$", "", written)
    if name not in _NAMED:
        refuse_unmodelled(written, text)
        raise ModelError(
            f"unknown model {text!r}: give the path of its config.json, or {suggest(name, _NAMED)}"
        )
    return _model(name, _precision(written), _NAMED[name])


def model_from_config(text: str, name: str) -> Model:
    try:
        whole = msgspec.convert(json.loads(text), dict[str, Any])
        fields = whole | msgspec.convert(whole.get("text_config") or {}, dict[str, Any])
        given = {_SYNONYMS.get(k, k): value for k, value in fields.items() if value is not None}
        config = msgspec.convert(given, _Config, strict=False)
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise ModelError(f"{name} is not a transformer's config.json: {error}") from None
    if odd := next((key for key in _NOT_MODELLED if key in given), None):
        raise ModelError(f"{name} has {odd}, and such layers are not modelled; use --fit")
    if not (config.intermediate_size or config.moe_intermediate_size):
        raise ModelError(f"{name} has no intermediate_size")
    if config.num_experts and not 0 < config.num_experts_per_tok <= config.num_experts:
        raise ModelError(f"{name} needs num_experts_per_tok, from 1 to {config.num_experts}")
    keys = ("quantization_config", "compression_config", "quantization")
    described = "".join(str(given.get(key) or "") for key in keys).lower()
    precision = _precision(described)
    # Integer weights may come with an FP8 cache or activations, and bitsandbytes has its own FP4.
    is_other = re.search(
        r"'type': 'int'|awq|gptq|bitsandbytes|load_in_|int[2-8]\b|w4a(fp)?8", described
    )
    if is_other or (described and precision == "bf16"):
        methods = re.findall(r"'quant_(?:method|algo)': '([\w-]+)", described)
        method = " ".join(methods) or "an unnamed method"
        integers = " to integers" * ("'type': 'int'" in described)
        raise ModelError(f"{name} is quantised{integers} with {method}, {_WAY_OUT}")
    return _model(name, precision, config)


def refuse_unmodelled(text: str, subject: str) -> None:
    """Raises if a model's name or a precision names a quantisation that is not modelled."""
    if found := re.search(_INTEGER_OR_OTHER, text):
        raise ModelError(f"{subject} means {found[0].upper()} quantisation, {_WAY_OUT}")


def _precision(text: str) -> str:
    if re.search(r"fp4|'num_bits': 4, .*'type': 'float'", text):
        return "fp4"
    return "fp8" if re.search("fp8|float-quantized", text) else "bf16"


def _model(name: str, precision: str, config: _Config) -> Model:
    layers, width, heads = config.num_hidden_layers, config.hidden_size, config.num_attention_heads
    head = config.head_dim or max(1, width // heads)
    cache_heads = config.num_key_value_heads or heads
    cached = 2 * cache_heads * head
    attention = width * (2 * heads * head + cached)
    if rank := config.kv_lora_rank:  # latent attention caches one short vector for all heads
        head, cache_heads = config.qk_nope_head_dim + config.qk_rope_head_dim, 1
        cached, query = rank + config.qk_rope_head_dim, config.q_lora_rank
        attention = query * (width + heads * head) if query else width * heads * head
        attention += width * cached + rank * heads * (config.qk_nope_head_dim + config.v_head_dim)
        attention += heads * config.v_head_dim * width
    # A sliding or linear layer's cache does not grow with the context.
    full = max(1, layers - sum(bool(re.match("sliding|linear", k)) for k in config.layer_types))
    step = config.interleave_moe_layer_step or config.decoder_sparse_step
    sparse = max(0, layers - config.first_k_dense_replace) // step if config.num_experts else 0
    expert = config.moe_intermediate_size or config.intermediate_size
    shared_experts = config.n_shared_experts or bool(config.interleave_moe_layer_step)
    shared = config.shared_expert_intermediate_size or shared_experts * expert
    dense = config.intermediate_size_mlp or config.intermediate_size
    feed_forward = 3 * width * ((layers - sparse) * dense + sparse * shared)
    vocabulary = config.vocab_size * width
    return Model(
        name,
        precision,
        layers,
        width,
        common_parameters=layers * attention + feed_forward + vocabulary,
        embedding_parameters=0 if config.tie_word_embeddings else vocabulary,
        expert_parameters=3 * width * expert * sparse * config.num_experts,
        expert_share=config.num_experts_per_tok / config.num_experts if sparse else 0.0,
        cache_values=full * cached,
        cache_heads=cache_heads,
        attention_width=full * heads * head,
    )
