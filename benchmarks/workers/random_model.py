"""A Llama with random weights, which needs no download. Its vocabulary is three-letter words."""

import itertools
import json
import random
import string
from pathlib import Path
from typing import NamedTuple

NAME = "random"
ITEM_BYTES = {"float32": 4, "bfloat16": 2}


class Shape(NamedTuple):
    """The dimensions of a Llama."""

    vocabulary: int
    width: int
    inner: int
    layers: int
    heads: int
    kv_heads: int

    @property
    def kv_width(self) -> int:
        return self.kv_heads * self.width // self.heads

    def step_bytes(self, dtype: str, cached_tokens: float) -> float:
        """The bytes that a decode step must read: the matrices, and the keys and values."""
        layer = self.width * (2 * self.width + 2 * self.kv_width + 3 * self.inner)
        cache = 2 * self.kv_width * cached_tokens
        return (self.layers * (layer + cache) + self.vocabulary * self.width) * ITEM_BYTES[dtype]


# The first three are Llama 3.1 8B, Llama 3.2 1B and SmolLM2, each with an output matrix of its own.
SIZES = {
    "8b": Shape(128_256, 4096, 14_336, 32, 32, 8),
    "1b": Shape(128_256, 2048, 8192, 16, 32, 8),
    "135m": Shape(49_152, 576, 1536, 30, 9, 3),
    "15m": Shape(4096, 512, 1408, 4, 8, 2),
    "tiny": Shape(512, 64, 96, 2, 4, 2),
}


def words(size: str) -> list[str]:
    """The vocabulary. With its space a token has four bytes, as in English."""
    spellings = map("".join, itertools.product(string.ascii_letters, repeat=3))
    return list(itertools.islice(spellings, SIZES[size].vocabulary))


def write_model(folder: str, size: str, dtype: str) -> None:
    import torch
    import transformers
    from safetensors.torch import save_file
    from tokenizers import Tokenizer, models, pre_tokenizers

    shape = SIZES[size]
    config = transformers.LlamaConfig(
        vocab_size=shape.vocabulary,
        hidden_size=shape.width,
        intermediate_size=shape.inner,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        max_position_embeddings=16_384,
        architectures=["LlamaForCausalLM"],
        dtype=dtype,
    )
    config.save_pretrained(folder)
    ids = {word: token for token, word in enumerate(words(size))}
    tokenizer = Tokenizer(models.WordLevel(ids, unk_token="aaa"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        chat_template="{% for message in messages %}{{ message.content }} {% endfor %}",
    ).save_pretrained(folder)
    with torch.device("meta"):
        tensors = transformers.LlamaForCausalLM(config).state_dict()

    # Drawing billions of numbers takes minutes, so each matrix is cut from the same ones.
    count = max(shape.vocabulary, shape.inner) * shape.width + 2**20
    noise = torch.randn(count, generator=torch.manual_seed(0)).to(getattr(torch, dtype))
    chance, files = random.Random(0), {}
    for at, (name, like) in enumerate(tensors.items()):
        weight = noise[chance.randrange(2**20) :][: like.numel()].view(like.shape)
        if "embed" not in name:
            weight = weight * like.shape[1] ** -0.5 if like.ndim == 2 else 1 + weight / 10
        files[name] = f"model-{at}.safetensors"
        save_file({name: weight}, Path(folder, files[name]), {"format": "pt"})
    index = {"metadata": {}, "weight_map": files}
    Path(folder, "model.safetensors.index.json").write_text(json.dumps(index))
