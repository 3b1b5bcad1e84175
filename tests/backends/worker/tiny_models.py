"""Checkpoints with random weights, small enough to make on the spot."""

import json
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

VOCAB_SIZE = 260
END = 256
_SIZES = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 320,
    "bos_token_id": END,
    "eos_token_id": END,
    "pad_token_id": END,
}
_ROPE = {"rope_theta": 1000.0, "factor": 4.0}
_STRETCHED = _ROPE | {"original_max_position_embeddings": 80}
_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    "{% if mood %}({{ mood }}) {% endif %}assistant:"
)

LLAMA_FAMILY = {
    "llama": ("llama", {"tie_word_embeddings": True}),
    "llama-biases-linear-rope": (
        "llama",
        {
            "attention_bias": True,
            "mlp_bias": True,
            "rope_parameters": _ROPE | {"rope_type": "linear"},
        },
    ),
    "llama3-rope": (
        "llama",
        {
            "rope_parameters": _STRETCHED
            | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
        },
    ),
    "llama-stray-window": ("llama", {"sliding_window": 12}),
    "mistral-window": ("mistral", {"sliding_window": 20}),
    "qwen2-one-window": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 12, "max_window_layers": 1},
    ),
    "qwen3-yarn": (
        "qwen3",
        {"head_dim": 16, "rope_parameters": _STRETCHED | {"rope_type": "yarn"}},
    ),
}
TORCH_ONLY = {
    "gpt2": ("gpt2", {}),
    "gpt-neox": ("gpt_neox", {}),
    "phi3": ("phi3", {}),
    "gemma3": ("gemma3_text", {"head_dim": 8, "sliding_window": 12}),
}
OTHERS = {
    "long": ("llama", {"max_position_embeddings": 1024}),
    "gemma2": ("gemma2", {"head_dim": 8}),
    "bloom": ("bloom", {}),
    "bert": ("bert", {}),
}


def save_tiny(name: str, folder: Path) -> None:
    kind, options = (LLAMA_FAMILY | TORCH_ONLY | OTHERS)[name]
    grouped = {} if kind in ("gpt2", "gpt_neox", "bloom", "bert") else {"num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(kind, **_SIZES | grouped | options)
    auto = transformers.AutoModel if kind == "bert" else transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    model = auto.from_config(config)
    with torch.no_grad():
        # Biases start at zero and gains at one, which would hide any mistake in using them.
        for parameter in model.parameters():
            parameter.add_(0.2 * torch.randn_like(parameter))
    model.save_pretrained(folder, max_shard_size="40KB" if kind == "mistral" else "1GB")
    save_tokenizer(folder, chat=kind != "gpt2")
    if kind == "bert":
        _save_pooling(folder)


def save_multimodal(kind: str, text_name: str, folder: Path):
    """Returns the whole model, whose text model is like `text_name`."""
    text_kind, options = (LLAMA_FAMILY | TORCH_ONLY)[text_name]
    text = _SIZES | {"model_type": text_kind, "num_key_value_heads": 2} | options
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "image_size": 28, "patch_size": 14}
    config = transformers.AutoConfig.for_model(kind, text_config=text, vision_config=vision)
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.2 * torch.randn_like(parameter))
    model.save_pretrained(folder)
    save_tokenizer(folder)
    return model


def save_tokenizer(folder: Path, *, chat: bool = True) -> None:
    """One token for each byte, and four special ones."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({letter: at for at, letter in enumerate(letters)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(["<end>", "<a>", "<b>", "<c>"])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<end>", chat_template=_TEMPLATE if chat else None
    ).save_pretrained(folder)


def _save_pooling(folder: Path) -> None:
    modules = [
        {"type": f"sentence_transformers.models.{kind}", "path": path}
        for kind, path in (("Transformer", ""), ("Pooling", "1_Pooling"))
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "sentence_bert_config.json").write_text('{"max_seq_length": 30}')
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text('{"pooling_mode_cls_token": true}')
