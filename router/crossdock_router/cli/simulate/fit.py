"""Fits a profile to an idle OpenAI-compatible endpoint, or to a live pool's recent calls."""

import http.client
import json
import random
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import pairwise
from statistics import mean
from typing import Any, NamedTuple

import click

from crossdock_policies.policy.schema import Profile
from crossdock_policies.sim.fit import DecodeSample, FitError, Served, fit_profile, fit_traffic
from crossdock_policies.suggest import suggest

_SHORT_WORDS, _LONG_WORDS = 10, 400
_NEW_TOKENS = 32
_ROUNDS = 3
_TIMEOUT_SECONDS = 300
_WORDS = ("ship", "road", "box", "rain", "salt", "door", "wheel", "map", "rope", "night", "iron")


class _TimedStream(NamedTuple):
    prompt_tokens: int
    sent_at: float
    chunk_times: list[float]


def measure_profile(
    url: str, model: str | None, concurrency: int, chunk: int, key: str | None
) -> Profile:
    if "@" in url or "?" in url:
        raise click.UsageError("The URL must not hold credentials or a query.")
    endpoint = _Endpoint(url, model, key)
    click.echo(f"Measuring {endpoint.model}; keep other traffic off the endpoint.", err=True)
    endpoint.stream(_LONG_WORDS, 2)  # the first call may compile or allocate
    prefills: list[tuple[int, float]] = []
    # A batch of one takes faster kernels, so a line through it is too fast at part load.
    few = 2 if concurrency > 3 else 1
    kinds = [(few, _SHORT_WORDS), (concurrency, _SHORT_WORDS), (concurrency, _LONG_WORDS // 2)]
    rounds = []
    for _ in range(_ROUNDS):  # taking turns, so that a slow spell does not fall on one kind
        lone = [endpoint.stream(words, 2) for words in (_SHORT_WORDS, 100, 200, _LONG_WORDS)]
        prefills += [(it.prompt_tokens, it.chunk_times[0] - it.sent_at) for it in lone]
        rounds.append([_decode(endpoint, *kind) for kind in kinds])
    if len({tokens for tokens, _ in prefills}) == 1:
        raise click.ClickException(f"{url} reports the same prompt_tokens for every prompt")
    light, crowd, long_crowd = (
        sorted(samples, key=lambda sample: sample.step_seconds)[_ROUNDS // 2]
        for samples in zip(*rounds, strict=True)
    )
    return fit_profile(prefills, light, crowd, long_crowd, chunk)


def recorded_profile(calls: list[dict[str, Any]], pool: str, chunk: int) -> Profile:
    """A profile from the router's recent calls, leaving out those that were retried."""
    by_pool: dict[str, list[Served]] = {}
    for call in calls:
        if len(call["attempts"]) == 1:
            at, first, attempt = call["at"], call["first_token_seconds"], call["attempts"][0]
            times = at + call["queue_seconds"], first and at + first, at + call["seconds"]
            tokens = call["prompt_tokens"], call["completion_tokens"]
            served = Served(attempt["endpoint"], *times, *tokens)
            by_pool.setdefault(attempt["pool"], []).append(served)
    if pool not in by_pool:
        raise click.ClickException(f"no recent call ran on {pool!r}; {suggest(pool, by_pool)}")
    try:
        return fit_traffic(by_pool[pool], chunk)
    except FitError as error:
        raise click.ClickException(f"cannot fit {pool!r}: {error}; use --fit URL") from None


def _decode(endpoint: "_Endpoint", sequences: int, words: int) -> DecodeSample:
    """The mean time between tokens once every prefill has ended.

    A median would drop the slow steps, and those are the ones that arrivals queue behind.
    """
    with ThreadPoolExecutor(sequences) as threads:
        streams = list(threads.map(lambda _: endpoint.stream(words, _NEW_TOKENS), range(sequences)))
    start = max(stream.chunk_times[0] for stream in streams)
    steps = [(a, b) for s in streams for a, b in pairwise(s.chunk_times) if a >= start]
    if not steps:
        raise click.ClickException(
            "the answers were too short, or did not run together; try a lower --concurrency"
        )
    # Answers end at different times, so each step counts the sequences that were still running.
    batches = [[s for s in streams if s.chunk_times[-1] > (a + b) / 2] for a, b in steps]
    contexts = (sum(s.prompt_tokens + _NEW_TOKENS / 2 for s in batch) for batch in batches)
    return DecodeSample(mean(map(len, batches)), mean(contexts), mean(b - a for a, b in steps))


class _Endpoint:
    def __init__(self, url: str, model: str | None, key: str | None) -> None:
        if not url.startswith(("http://", "https://")):
            raise click.BadParameter("must start with http:// or https://", param_hint="--fit")
        self._base = url.rstrip("/").removesuffix("/v1") + "/v1"
        self._key = key
        self.model = model or self._first_model()

    def stream(self, words: int, new_tokens: int) -> _TimedStream:
        # Random words come first, so that no prefix cache can help.
        filler = " ".join(random.choices(_WORDS, k=words))
        prompt = f"{random.randrange(10**6)} {filler}\nWrite a very long story with those words."
        body = {
            "model": self.model,
            "messages": [{"role": "user", "content": prompt}],
            "max_tokens": new_tokens,
            "temperature": 0,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        prompt_tokens, sent_at, times = len(prompt) // 4, time.perf_counter(), []
        with self._request("/chat/completions", body) as response:
            for line in response:
                if not line.startswith(b"data:") or line[5:].strip() == b"[DONE]":
                    continue
                chunk = json.loads(line[5:])
                if chunk.get("error"):
                    raise click.ClickException(f"the engine failed: {chunk['error']}")
                prompt_tokens = (chunk.get("usage") or {}).get("prompt_tokens", prompt_tokens)
                delta = (chunk.get("choices") or [{}])[0].get("delta") or {}
                if any(delta.get(key) for key in ("content", "reasoning", "reasoning_content")):
                    times.append(time.perf_counter())
        if not times:
            raise click.ClickException(f"{self._base} streamed no text for {self.model!r}")
        return _TimedStream(prompt_tokens, sent_at, times)

    def _first_model(self) -> str:
        with self._request("/models", None) as response:
            return str(json.load(response)["data"][0]["id"])

    @contextmanager
    def _request(self, path: str, body: dict[str, Any] | None) -> Iterator[Any]:
        url = self._base + path
        try:
            data = None if body is None else json.dumps(body).encode()
            request = urllib.request.Request(url, data, {"content-type": "application/json"})
            if self._key:
                request.add_unredirected_header("authorization", f"Bearer {self._key.strip()}")
            with urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS) as response:
                yield response
        except urllib.error.HTTPError as error:
            answer = error.read(500).decode(errors="replace")
            raise click.ClickException(f"{url} answered {error.code}: {answer}") from None
        except (OSError, http.client.HTTPException) as error:
            cause = getattr(error, "reason", error)
            raise click.ClickException(f"cannot reach {url}: {cause}") from None
        except (ValueError, LookupError, TypeError, AttributeError):
            raise click.ClickException(f"{url} did not answer as an OpenAI server does") from None
