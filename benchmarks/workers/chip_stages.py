"""The stages of worker-chip. Each imports its framework only in its own process."""

import json
import os
import random
import time
from pathlib import Path
from typing import NamedTuple

# Llama 3.1 8B, Llama 3.2 1B with its own head, SmolLM2 likewise, and one for tests.
SIZES = {
    "8b": (128_256, 4096, 14_336, 32, 32, 8),
    "1b": (128_256, 2048, 8192, 16, 32, 8),
    "135m": (49_152, 576, 1536, 30, 9, 3),
    "tiny": (512, 64, 96, 2, 4, 2),
}
_CHECKED_ROWS = 4
_STEP_TOKENS = 512


class Run(NamedTuple):
    """One worker's speed and output on the chip."""

    device_name: str
    rate: float
    timed: list[list[int]]  # Each has a prompt and its answer.
    scored: list[tuple[list[int], list[float]]]  # The same, and the answer's log-probabilities.


class Errors(NamedTuple):
    """How far a run's tokens and logprobs are from a plain forward pass."""

    drifts: list[float]
    shortfalls: list[float]


def prompts_for(options, seed):
    chance, vocabulary = random.Random(seed), range(SIZES[options.size][0])
    return [chance.choices(vocabulary, k=options.tokens) for _ in range(options.batch)]


def decode_rate(times):
    """Tokens a second while every sequence is writing, from the times of each one's tokens."""
    start, end = max(own[0] for own in times), min(own[-1] for own in times)
    assert start < end, "the batch never ran at once"
    return sum(start < at <= end for own in times for at in own) / (end - start)


def write_model(folder, options):
    """Returns the bytes that a decode step must read."""
    import torch
    import transformers
    from safetensors.torch import save_file
    from tokenizers import Tokenizer, models

    vocabulary, width, inner, layers, heads, kv_heads = SIZES[options.size]
    config = transformers.LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=inner,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        architectures=["LlamaForCausalLM"],
        dtype=options.dtype,
    )
    config.save_pretrained(folder)
    words = Tokenizer(models.BPE({f"w{token}": token for token in range(vocabulary)}, []))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    with torch.device("meta"):
        shapes = transformers.LlamaForCausalLM(config).state_dict()

    # Drawing billions of numbers takes minutes, so each matrix is cut from the same ones.
    chance, dtype = random.Random(0), getattr(torch, options.dtype)
    noise = torch.randn(max(vocabulary, inner) * width + 2**20, generator=torch.manual_seed(0))
    noise, files, read = noise.to(dtype), {}, 0
    for at, (name, like) in enumerate(shapes.items()):
        weight = noise[chance.randrange(2**20) :][: like.numel()].view(like.shape)
        if "embed" not in name:
            weight = weight * like.shape[1] ** -0.5 if like.ndim == 2 else 1 + weight / 10
            read += weight.nbytes
        files[name] = f"model-{at}.safetensors"
        save_file({name: weight}, Path(folder, files[name]), {"format": "pt"})
    index = {"metadata": {}, "weight_map": files}
    Path(folder, "model.safetensors.index.json").write_text(json.dumps(index))
    token_bytes = 2 * layers * kv_heads * (width // heads) * dtype.itemsize
    return read + options.batch * 1.5 * options.tokens * token_bytes


def run_worker(folder, framework, options):
    if framework == "jax":
        os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"  # Or TorchTPU might claim the chip.
    from crossdock_backends.worker.checkpoint import Checkpoint
    from crossdock_backends.worker.generator import Generator
    from crossdock_backends.worker.loading import open_backend
    from crossdock_backends.worker.sampling import Sampler, Sampling
    from crossdock_backends.worker.sequence import Sequence
    from crossdock_backends.worker.settings import Settings
    from crossdock_backends.worker.text_stream import TextStream
    from crossdock_backends.worker.tokenizer import Tokenizer

    settings = Settings(
        framework,
        folder,
        options.device,
        options.dtype,
        max_batch=options.batch,
        max_model_len=2 * options.tokens,
        step_tokens=_STEP_TOKENS,
        kv_tokens=(options.batch + 1) * 2 * options.tokens,
    )
    backend, checkpoint = open_backend(settings), Checkpoint(Path(folder))
    generator, tokenizer = Generator(backend.decoder(checkpoint)), Tokenizer(Path(folder))

    def answer(seed, length, logprobs):
        greedy = Sampling(temperature=0)
        deltas = {
            Sequence(
                it, length, Sampler(greedy), TextStream(tokenizer.decode), logprobs=logprobs
            ): []
            for it in prompts_for(options, seed)
        }
        for sequence in deltas:
            generator.add(sequence)
        while (load := generator.load()).running or load.waiting:
            outcomes, now = generator.step(lambda priority: False), time.perf_counter()
            for outcome in outcomes:
                if isinstance(outcome.result, Exception):
                    raise outcome.result
                deltas[outcome.work].append((now, outcome.result))
        return list(deltas.items())

    scored, timed = answer(0, 8, 0), answer(1, options.tokens, None)
    checked = slice(None, None, max(1, options.batch // _CHECKED_ROWS))
    return Run(
        backend.hardware(checkpoint).device_name,
        decode_rate([[at for at, _ in own] for _, own in timed]),
        [sequence.tokens for sequence, _ in timed[checked]],
        [(it.tokens, [delta.score.logprob for _, delta in own]) for it, own in scored[checked]],
    )


def run_plain(folder, runs, options):
    """Each run's errors against transformers with no cache, and the GB/s that a sum reads."""
    import torch
    from transformers import AutoModelForCausalLM

    device = "cuda" if options.device == "gpu" and torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager").to(device)

    @torch.inference_mode()
    def scores(rows):
        """Each answer token's logprob, and how far it is below the best token's."""
        tokens = torch.tensor(rows, device=device)
        logprobs = model(tokens).logits[:, options.tokens - 1 : -1].float().log_softmax(2)
        own = logprobs.gather(2, tokens[:, options.tokens :, None])[..., 0]
        return own.cpu(), (logprobs.amax(2) - own).cpu()

    errors = {}
    for name, run in runs.items():
        rows, logprobs = zip(*run.scored, strict=True)
        drifts = (scores(rows)[0] - torch.tensor(logprobs)).abs()
        errors[name] = Errors(drifts.flatten().tolist(), scores(run.timed)[1].flatten().tolist())
    if options.bandwidth or (device == "cpu") != (options.device == "cpu"):
        return errors, None
    values, seconds = torch.ones(2**28, device=device), []
    for _ in range(5):
        started = time.perf_counter()
        values.sum().item()
        seconds.append(time.perf_counter() - started)
    return errors, values.nbytes / min(seconds) / 1e9


def run_continuous(folder, options):
    from transformers import AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig

    model = AutoModelForCausalLM.from_pretrained(folder)
    model.to("cuda" if options.device == "gpu" else options.device)
    # Unless it is told a size, it takes most of the memory.
    sizes = ContinuousBatchingConfig(
        page_size=2 * options.tokens, num_blocks=2 * options.batch, max_batch_tokens=_STEP_TOKENS
    )
    with model.continuous_batching_context_manager(
        GenerationConfig(do_sample=False, eos_token_id=-1),
        continuous_batching_config=sizes if options.device != "gpu" else None,
    ) as manager:
        print(f"transformers attends with {model.config._attn_implementation}", flush=True)
        for seed, length in enumerate((8, options.tokens)):
            prompts = prompts_for(options, seed)
            for prompt in prompts:
                manager.add_request(prompt, max_new_tokens=length, record_timestamps=True)
            results = [manager.get_result(timeout=options.seconds) for _ in prompts]
            assert all(len(result.generated_tokens) == length for result in results)
    return decode_rate([result.timestamps for result in results])
