"""The stages of worker-chip. Each imports its framework only in its own process.

A stage yields `(key, value)` as soon as it has a result, so a later failure cannot lose the result.
"""

import asyncio
import gc
import json
import multiprocessing
import os
import random
import socket
import statistics
import threading
import time
import urllib.request
from pathlib import Path
from typing import NamedTuple

from benchmarks.workers import random_model
from benchmarks.workers.random_model import SIZES

_DECODE_STEPS = 96
_CHECKED_ROWS = 4


class Case(NamedTuple):
    """One measurement. Its `kind` is decode, prefill, ttft or logprobs."""

    kind: str
    sequences: int
    tokens: int

    def __str__(self) -> str:
        return f"{self.kind}, {self.sequences} x {self.tokens:,} tokens"


class Sample(NamedTuple):
    """A greedy answer, which transformers will check."""

    prompt: list[int]
    answer: list[int]
    logprobs: list[float]


class Figure(NamedTuple):
    """A case's result, in tokens a second or, for TTFT, in milliseconds."""

    value: float
    context_tokens: float = 0
    samples: tuple[Sample, ...] = ()


class Loaded(NamedTuple):
    """What a worker runs on, once it is warm."""

    device_name: str
    path: str


class Errors(NamedTuple):
    """How far a worker's log-probabilities and tokens are from transformers'."""

    drifts: list[float]
    shortfalls: list[float]


def end_with_parent():
    """Ends this process when its parent ends, since an orphan would keep the chip's memory."""

    def watch():
        multiprocessing.parent_process().join()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def decode_figure(times, prompt_tokens):
    """The rate and the mean context while every sequence decodes, from each token's time."""
    start, end = max(own[0] for own in times), min(own[-1] for own in times)
    if start >= end:
        raise RuntimeError("The sequences never all decoded at once.")
    places = [place for own in times for place, at in enumerate(own) if start < at <= end]
    return Figure(len(places) / (end - start), prompt_tokens + statistics.mean(places))


def _step_tokens(options):
    return 256 if options.device == "cpu" else 2048  # These are the worker's defaults.


def _lengths(case, options):
    """The tokens in each prompt and in each answer."""
    if case.kind != "decode":
        return case.tokens, 8 if case.kind == "logprobs" else 1
    # The first sequence decodes while the others prefill, and must outlast them.
    prefill_steps = case.sequences * case.tokens // (_step_tokens(options) - case.sequences)
    answer = prefill_steps + max(16, _DECODE_STEPS // options.shrink)
    return max(case.tokens - answer // 2, case.tokens // 2), answer


def _settings(folder, framework, cases, options):
    from crossdock_backends.worker.settings import Settings

    # Each sequence has room for the unused end of its last page.
    lengths = {case: sum(_lengths(case, options)) + 32 for case in cases}
    return Settings(
        framework,
        folder,
        options.device,
        options.dtype,
        served_name=random_model.NAME,
        max_batch=max(case.sequences for case in cases),
        max_model_len=max(lengths.values()),
        step_tokens=_step_tokens(options),
        kv_tokens=max(case.sequences * length for case, length in lengths.items()),
        threads=options.threads,
    )


def _measure(case, answer, options):
    """Runs a case through `answer(prompts, length, logprobs)`, which gives times and samples."""
    chance, vocabulary = random.Random(str(case)), range(SIZES[options.size].vocabulary)
    prompt_tokens, length = _lengths(case, options)

    def run():
        # Every prompt is new, so the prefix cache saves nothing.
        prompts = [chance.choices(vocabulary, k=prompt_tokens) for _ in range(case.sequences)]
        started = time.perf_counter()
        times, samples = answer(prompts, length, case.kind == "logprobs")
        checked = tuple(samples[:: max(1, case.sequences // _CHECKED_ROWS)])
        return [[at - started for at in own] for own in times], checked

    times, samples = run()
    if case.kind == "logprobs":
        return Figure(0, samples=samples)
    if case.kind == "decode":
        return decode_figure(times, prompt_tokens)._replace(samples=samples)
    # The run above is not timed, because a library may tune itself for a new shape.
    seconds = statistics.median(run()[0][0][0] for _ in range(3 if case.kind == "prefill" else 15))
    return Figure(case.tokens / seconds if case.kind == "prefill" else 1000 * seconds, 0, samples)


def write_weights(folder, options):
    random_model.write_model(folder, options.size, options.dtype)
    yield "written", True


def run_engine(folder, framework, options, cases):
    """Steps a worker's generator, with no server."""
    if framework == "jax":
        os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"  # Or TorchTPU might claim the chip.
    from crossdock_backends.worker.checkpoint import Checkpoint
    from crossdock_backends.worker.generator import Generator
    from crossdock_backends.worker.loading import open_backend
    from crossdock_backends.worker.sampling import Sampler, Sampling
    from crossdock_backends.worker.sequence import Sequence
    from crossdock_backends.worker.text_stream import TextStream
    from crossdock_backends.worker.tokenizer import Tokenizer

    backend = open_backend(_settings(folder, framework, cases, options))
    checkpoint, tokenizer = Checkpoint(Path(folder)), Tokenizer(Path(folder))
    decoder = backend.decoder(checkpoint)
    generator = Generator(decoder)
    gc.freeze()  # A serving worker does so too, since a full collection would stall a step.
    yield "loaded", Loaded(backend.hardware(checkpoint).device_name, _path_of(decoder))

    def answer(prompts, length, logprobs):
        times, samples = {}, {}
        for prompt in prompts:
            greedy, text = Sampler(Sampling(temperature=0)), TextStream(tokenizer.decode)
            sequence = Sequence(prompt, length, greedy, text, logprobs=0 if logprobs else None)
            times[sequence], samples[sequence] = [], Sample(prompt, [], [])
            generator.add(sequence)
        while (load := generator.load()).running or load.waiting:
            outcomes, now = generator.step(lambda priority: False), time.perf_counter()
            for outcome in outcomes:
                if isinstance(outcome.result, Exception):
                    raise outcome.result
                times[outcome.work].append(now)
                samples[outcome.work].answer.append(outcome.result.token)
                if logprobs:
                    samples[outcome.work].logprobs.append(outcome.result.score.logprob)
        return list(times.values()), list(samples.values())

    for case in cases:
        yield case, _measure(case, answer, options)


def _path_of(decoder):
    if hasattr(decoder, "path"):
        return decoder.path
    attention = getattr(getattr(decoder, "_step", None), "_attention", None)
    return type(attention or decoder).__name__


def _serve(settings, port):
    from crossdock_backends.worker.serve import serve

    end_with_parent()
    try:
        from uvloop import run
    except ImportError:
        run = asyncio.run
    run(serve(settings, "127.0.0.1", port))


def run_server(folder, framework, options, cases):
    """Streams sampled completions from a worker, whose process does not share this one's GIL."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url, settings = f"http://127.0.0.1:{port}", _settings(folder, framework, cases, options)
    server = multiprocessing.get_context("spawn").Process(target=_serve, args=(settings, port))
    server.start()

    def answer(prompts, length, logprobs):
        return asyncio.run(_stream_all(url, prompts, length)), []

    try:
        device_name = _card_when_ready(url, server)["crossdock"]["device_name"]
        yield "loaded", Loaded(device_name, "")
        for case in cases:
            yield case, _measure(case, answer, options)
    finally:
        server.kill()
        server.join()


def _card_when_ready(url, server):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    while server.is_alive():
        try:
            with direct.open(f"{url}/v1/models") as reply:
                return json.load(reply)["data"][0]
        except OSError:
            time.sleep(0.2)
    raise RuntimeError("The worker ended before it was ready.")


async def _stream_all(url, prompts, length):
    import aiohttp

    body = {"model": random_model.NAME, "max_tokens": length, "ignore_eos": True, "stream": True}
    body |= {"temperature": 0.8, "top_p": 0.95}

    async def token_times(session, prompt):
        times = []
        async with session.post(f"{url}/v1/completions", json=body | {"prompt": prompt}) as reply:
            reply.raise_for_status()
            async for line in reply.content:
                if line.startswith(b"data: {"):
                    # An event may hold several tokens, and each token is one word.
                    text = json.loads(line[6:])["choices"][0]["text"]
                    times += [time.perf_counter()] * len(text.split())
        if len(times) != length:
            raise RuntimeError(f"A stream had {len(times)} tokens, and not {length}.")
        return times

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        return await asyncio.gather(*(token_times(session, prompt) for prompt in prompts))


def run_reference(folder, options, samples):
    """Yields the errors of each key's samples against transformers with no cache."""
    import torch
    from transformers import AutoModelForCausalLM

    device = "cuda" if options.device == "gpu" and torch.cuda.is_available() else "cpu"
    if (device == "cpu") == (options.device == "cpu"):
        values, seconds = torch.ones(2**26 if device == "cpu" else 2**30, device=device), []
        for _ in range(5):
            started = time.perf_counter()
            values.sum().item()
            seconds.append(time.perf_counter() - started)
        yield "bandwidth", values.nbytes / min(seconds) / 1e9
    model = AutoModelForCausalLM.from_pretrained(folder).to(device).requires_grad_(False)
    for key, own in samples.items():
        errors = Errors([], [])
        for prompt, answer, logprobs in own:
            tokens = torch.tensor([prompt + answer[:-1]], device=device)
            logits = model(tokens, use_cache=False, logits_to_keep=len(answer)).logits[0]
            expected = logits.float().log_softmax(1).cpu()
            picked = expected[torch.arange(len(answer)), torch.tensor(answer)]
            errors.shortfalls.extend((expected.amax(1) - picked).tolist())
            if logprobs:
                errors.drifts.extend((picked - torch.tensor(logprobs)).abs().tolist())
        yield key, errors
