"""Builds a ready, warmed-up model from the settings. Only here is a framework chosen."""

import importlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from crossdock_backends.worker.checkpoint import Checkpoint
from crossdock_backends.worker.download import fetch_model
from crossdock_backends.worker.embedder import Embedder
from crossdock_backends.worker.generator import Generator
from crossdock_backends.worker.grammar import Grammars
from crossdock_backends.worker.pooling import Pooling, Scoring
from crossdock_backends.worker.runner import Decoder, Encoder, Hardware
from crossdock_backends.worker.settings import Settings
from crossdock_backends.worker.sizing import choose_length
from crossdock_backends.worker.tokenizer import Tokenizer


class Backend(Protocol):
    """A framework that has found its device."""

    def check(self, checkpoint: Checkpoint) -> None:
        """Refuses a model that this framework cannot run. It reads no weights."""

    def hardware(self, checkpoint: Checkpoint) -> Hardware: ...

    def decoder(self, checkpoint: Checkpoint) -> Decoder: ...

    def encoder(self, checkpoint: Checkpoint) -> Encoder: ...


@dataclass(frozen=True)
class Model:
    """A loaded and warmed-up model, with all that the server needs to serve it."""

    name: str
    source: str  # The hub id or path, as the operator gave it.
    fingerprint: str
    hardware: Hardware
    routes: list[str]
    max_model_len: int
    vocab_size: int
    width: int
    end_tokens: frozenset[int]
    sampling_defaults: dict[str, Any]
    tokenizer: Tokenizer
    stepper: Generator | Embedder
    grammars: Grammars


def open_backend(settings: Settings) -> Backend:
    if settings.threads:
        os.environ["PJRT_NPROC"] = str(settings.threads)  # XLA reads it once, as it starts.
    module = importlib.import_module(f"{__package__}.{settings.framework}_backend.backend")
    backend: Backend = module.Backend(settings)
    return backend


def load_model(settings: Settings) -> Model:
    backend = open_backend(settings)  # First, so that an absent device costs no download.

    def check(folder: Path) -> None:
        configs = Checkpoint(folder)
        configs.check()
        backend.check(configs)

    checkpoint = Checkpoint(fetch_model(settings.model, check))
    hardware = backend.hardware(checkpoint)
    tokenizer = Tokenizer(checkpoint.folder)
    stepper: Generator | Embedder
    if not checkpoint.generates:
        pooling: Pooling | Scoring
        if checkpoint.is_classifier:
            routes, pooling = ["rerank"], Scoring.of(checkpoint)
        else:
            routes, pooling = ["embeddings"], Pooling.of(checkpoint)
        trained_on = checkpoint.read("sentence_bert_config.json").get("max_seq_length")
        length = choose_length(settings.max_model_len or trained_on, checkpoint.max_positions)
        step_tokens = settings.step_tokens or (512 if hardware.device == "cpu" else 8192)
        stepper = Embedder(backend.encoder(checkpoint), pooling, length, step_tokens)
    else:
        routes = ["chat", "completions"] if tokenizer.has_chat_template else ["completions"]
        decoder = backend.decoder(checkpoint)
        length = decoder.limits.max_model_len
        stepper = Generator(decoder, prefix_cache=settings.prefix_cache)
    end_tokens = frozenset(checkpoint.end_tokens | tokenizer.end_tokens)
    return Model(
        name=settings.name,
        source=settings.model,
        fingerprint=checkpoint.fingerprint(hardware.dtype),
        hardware=hardware,
        routes=[*routes, "tokenize"],
        max_model_len=length,
        vocab_size=checkpoint.config.vocab_size,
        width=checkpoint.config.hidden_size,
        end_tokens=end_tokens,
        sampling_defaults=checkpoint.sampling_defaults,
        tokenizer=tokenizer,
        stepper=stepper,
        grammars=Grammars(tokenizer, checkpoint.config.vocab_size, end_tokens),
    )
