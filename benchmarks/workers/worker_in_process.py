"""Both workers' batching loops beside transformers' padded `generate` and continuous batching.

Needs only torch, JAX and transformers:

    PYTHONPATH=backends python -m benchmarks worker-in-process [--device gpu] [--dtype bfloat16]
"""

import argparse
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    ContinuousBatchingConfig,
    GenerationConfig,
)

from benchmarks.workers.workload import MODEL, mixed_requests, print_rates, rotated
from crossdock_backends.worker.loading import Model, load_model
from crossdock_backends.worker.sampling import Sampler, Sampling
from crossdock_backends.worker.sequence import Sequence
from crossdock_backends.worker.settings import Settings
from crossdock_backends.worker.text_stream import TextStream

Tokens = list[list[int]]
Contender = Callable[[Tokens, list[int]], Tokens]

PADDED = "padded generate"
CONTINUOUS = "transformers continuous batching"


def run_worker(model: Model, prompts: Tokens, lengths: list[int]) -> Tokens:
    sequences = [
        Sequence(
            prompt, length, Sampler(Sampling(temperature=0)), TextStream(model.tokenizer.decode)
        )
        for prompt, length in zip(prompts, lengths, strict=True)
    ]
    for sequence in sequences:
        model.stepper.add(sequence)
    while any(sequence.generated < sequence.max_tokens for sequence in sequences):
        model.stepper.step(lambda priority: False)
    return [sequence.tokens[len(sequence.prompt) :] for sequence in sequences]


def run_padded(model, prompts: Tokens, lengths: list[int]) -> Tokens:
    width = max(map(len, prompts))
    tokens = [[0] * (width - len(prompt)) + prompt for prompt in prompts]
    mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]
    output = model.generate(
        torch.tensor(tokens, device=model.device),
        attention_mask=torch.tensor(mask, device=model.device),
        max_new_tokens=max(lengths),
        do_sample=False,
        eos_token_id=None,
    )
    return [row[width : width + n] for row, n in zip(output.tolist(), lengths, strict=True)]


@contextmanager
def continuous_batching(model) -> Iterator[Contender]:
    def run(prompts: Tokens, lengths: list[int]) -> Tokens:
        names = [
            manager.add_request(prompt, max_new_tokens=length)
            for prompt, length in zip(prompts, lengths, strict=True)
        ]
        results = {(done := manager.get_result(timeout=600)).request_id: done for _ in names}
        return [results[name].generated_tokens for name in names]

    # Unless it is told a size, it takes most of the memory, which the others need too.
    sizes = ContinuousBatchingConfig(num_blocks=64, max_batch_tokens=256)
    if model.device.type != "cpu":
        sizes = ContinuousBatchingConfig(max_memory_percent=0.3)
    with model.continuous_batching_context_manager(
        GenerationConfig(do_sample=False, eos_token_id=-1), continuous_batching_config=sizes
    ) as manager:
        yield run


def measure(contenders: dict[str, Contender], options) -> dict[str, list[float]]:
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    rates = {name: [] for name in contenders}
    agreeing = dict.fromkeys(contenders, 0)
    for round_number in range(options.rounds + 1):
        requests = mixed_requests(round_number, options.requests)
        prompts = tokenizer.apply_chat_template(
            [request.messages for request in requests], add_generation_prompt=True
        )["input_ids"]
        lengths = [request.max_tokens if round_number else 4 for request in requests]
        answers, seconds = {}, {}
        for name in rotated(list(contenders), round_number):
            started = time.perf_counter()
            answers[name] = contenders[name](prompts, lengths)
            seconds[name] = time.perf_counter() - started
            if list(map(len, answers[name])) != lengths:
                sys.exit(f"{name} gave answers of the wrong lengths")
        for name in contenders if round_number else ():  # Round 0 only warms up.
            rates[name].append(sum(lengths) / seconds[name])
            agreeing[name] += sum(map(list.__eq__, answers[name], answers[PADDED]))
    total = options.rounds * options.requests
    for name, count in agreeing.items():
        print(f"{name}: {count} of {total} answers equal those of {PADDED}")
    return rates


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--device", default="cpu", choices=["cpu", "gpu"])
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    parser.add_argument("--requests", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=3)


def main(options: argparse.Namespace) -> None:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # JAX shares the GPU here.

    workers = {}
    for framework in ("torch", "jax"):
        settings = Settings(
            framework,
            options.model,
            options.device,
            options.dtype,
            kv_tokens=512 * options.requests,
        )
        workers[f"crossdock {framework}"] = worker = load_model(settings)
        print(worker.hardware)

    def reference():
        model = AutoModelForCausalLM.from_pretrained(options.model, dtype=options.dtype)
        return model.to("cuda" if options.device == "gpu" else "cpu")

    contenders = {name: partial(run_worker, worker) for name, worker in workers.items()}
    contenders[PADDED] = partial(run_padded, reference())
    with continuous_batching(reference()) as contenders[CONTINUOUS]:
        rates = measure(contenders, options)
    compilations = workers["crossdock jax"].stepper.load().compilations
    print(f"JAX compilations after warm-up: {compilations}")
    met = [print_rates(rates, PADDED, 1.3), print_rates(rates, CONTINUOUS, 1.0), not compilations]
    sys.exit(0 if all(met) else 1)
