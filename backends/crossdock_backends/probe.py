"""Probes an endpoint for its health, its models, its load and its ability to answer."""

import asyncio
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec

from crossdock_backends.answers import judge_answer
from crossdock_backends.client import Origin
from crossdock_backends.dialects import Dialect
from crossdock_backends.failures import EngineFailure, read_error
from crossdock_backends.routes import PATHS

PROBE_SECONDS = 3.0

# SGLang reports a total, with an empty priority, and then each priority's part of it.
_PART_OF_A_TOTAL = re.compile(r'[{,]priority="[^"]')
_PROBE_HEADER = "x-request-id: crossdock-test\r\n"
SMALLEST_REQUESTS: dict[str, dict[str, Any]] = {
    "chat": {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1},
    "completions": {"prompt": "Hi", "max_tokens": 1},
    "embeddings": {"input": "Hi"},
    "responses": {"input": "Hi", "max_output_tokens": 16},  # the least that OpenAI takes
    "rerank": {"query": "Hi", "documents": ["Hi"]},
}


class _Worker(msgspec.Struct):
    """What our own workers add to their model list."""

    device: str = ""
    framework: str = ""
    routes: list[str] | None = None


class _Model(msgspec.Struct):
    id: str
    owned_by: Any = None
    parent: Any = None
    root: Any = None
    max_model_len: Any = None
    crossdock: _Worker = msgspec.field(default_factory=_Worker)


class _Models(msgspec.Struct):
    data: list[_Model]


@dataclass(frozen=True)
class Inventory:
    """What an endpoint's /v1/models lists."""

    models: frozenset[str]
    # Only our own workers report these.
    device: str = ""
    framework: str = ""
    routes: frozenset[str] | None = None
    # What the engine calls itself.
    engine: str = ""
    contexts: Mapping[str, int] = field(default_factory=dict)
    # The base model of each LoRA adapter.
    bases: Mapping[str, str] = field(default_factory=dict)
    # Where the engine loaded each model from.
    roots: Mapping[str, str] = field(default_factory=dict)

    def is_other(self, later: "Inventory | None") -> bool:
        """Whether a later list shows another engine, and not just adapters that came or went."""
        return later is None or self._base_models() != later._base_models()

    def _base_models(self) -> set[tuple[str, str | None]]:
        return {(model, self.roots.get(model)) for model in self.models if model not in self.bases}


async def check_health(origin: Origin, dialect: Dialect, timeout: float = PROBE_SECONDS) -> None:
    if dialect.health_path is None:
        return
    if dialect.slow_health_seconds is None:
        status, _ = await origin.get(dialect.health_path, timeout)
    else:
        status = await _slow_status(
            origin, dialect.health_path, dialect.slow_health_seconds, timeout
        )
    if status == 404 and dialect.health_path != "/health":  # a proxy may pass only the usual route
        status, _ = await origin.get("/health", dialect.slow_health_seconds or timeout)
    if status != 200:
        raise EngineFailure(f"{dialect.health_path} answered {status}.")


async def _slow_status(origin: Origin, path: str, seconds: float, timeout: float) -> int:
    """The status of a slow health route. Meanwhile /v1/models must keep answering."""
    health = asyncio.create_task(origin.get(path, seconds))
    try:
        while not (await asyncio.wait([health], timeout=timeout))[0]:
            await origin.get("/v1/models", timeout)
        return health.result()[0]
    finally:
        health.cancel()
        await asyncio.gather(health, return_exceptions=True)


async def post(
    origin: Origin, path: str, body: object, seconds: float, headers: str | None = None
) -> bytes:
    """Sends a probe request. Returns the body of a 200, and raises for any other status."""
    headers = _PROBE_HEADER + (origin.probe_headers if headers is None else headers)
    exchange = await origin.fetch(path, msgspec.json.encode(body), headers, seconds)
    if exchange.status != 200:
        raise read_error(exchange.body, exchange.status, exchange.retry_after)
    return exchange.body


async def send_test(
    origin: Origin,
    model: str,
    route: str,
    fields: Mapping[str, Any],
    seconds: float,
    headers: str | None = None,
) -> bytes:
    """Returns the answer to the smallest request of a route, or raises."""
    body = {"model": model, **SMALLEST_REQUESTS[route], **fields}
    return judge_answer(await post(origin, PATHS[route], body, seconds, headers), route)[0]


async def find_api_path(origin: Origin) -> None:
    """A URL's path may come before /v1 or in its place. The list of models shows which."""
    guess = origin.path_is_versioned
    try:
        for versioned in (guess, not guess) if origin.has_path else ():
            origin.path_is_versioned = versioned
            if (await origin.get("/v1/models", PROBE_SECONDS))[0] == 200:
                guess = versioned
                return
    finally:
        origin.path_is_versioned = guess


async def read_inventory(origin: Origin, required: bool = True) -> Inventory:
    """Unless `required`, an API that has no model list passes with an empty one."""
    status, body = await origin.get("/v1/models", PROBE_SECONDS)
    if status in (404, 405) and not required:
        return Inventory(frozenset())
    if status != 200:
        hint = " Check the pool's key_env." if status in (401, 403) else ""
        raise EngineFailure(f"/v1/models answered {status}.{hint}")
    try:
        listing = msgspec.json.decode(body, type=_Models | list[_Model])
    except (ValueError, RecursionError) as error:
        if not required:
            return Inventory(frozenset())
        raise EngineFailure(f"/v1/models is not an OpenAI model list: {error}") from None
    models = listing.data if isinstance(listing, _Models) else listing
    first = models[0] if models else _Model("")
    worker = first.crossdock
    lengths = {m.id: m.max_model_len for m in models if isinstance(m.max_model_len, int)}
    bases = {m.id: m.parent for m in models if isinstance(m.parent, str) and m.parent != m.id}
    lengths = {name: lengths[base] for name, base in bases.items() if base in lengths} | lengths
    return Inventory(
        frozenset(model.id for model in models),
        worker.device,
        worker.framework,
        None if worker.routes is None else frozenset(worker.routes),
        "crossdock" if worker.framework else str(first.owned_by or ""),
        {name: length for name, length in lengths.items() if length > 0},
        bases,
        {m.id: m.root for m in models if isinstance(m.root, str) and m.root},
    )


async def read_gauges(origin: Origin, dialect: Dialect) -> dict[str, float]:
    """The engine's `running`, `waiting`, `kv_usage` and `cache_tokens`."""
    if not dialect.gauges:
        return {}
    try:
        status, body = await origin.get("/metrics", PROBE_SECONDS)
    except EngineFailure:
        return {}
    text = body.decode(errors="replace") if status == 200 else ""
    gauges = {}
    for ours, theirs in zip(("running", "waiting", "kv_usage"), dialect.gauges, strict=False):
        sample = rf"^{re.escape(theirs)}(\{{.*\}})? (\d+\.?\d*(?:[eE][-+]?\d+)?)"
        samples = re.findall(sample, text, re.MULTILINE)
        values = [float(value) for labels, value in samples if not _PART_OF_A_TOTAL.search(labels)]
        if values:
            gauges[ours] = max(values) if ours == "kv_usage" else sum(values)
    for pattern in dialect.cache_size:
        # Each data-parallel engine has a line. The first stands for all: we cannot choose among
        # them, so a run may leave its context in every one.
        if found := re.search(pattern, text, re.MULTILINE):
            size = math.prod(map(float, found.groups()))
            return gauges | {"cache_tokens": size} if math.isfinite(size) else gauges
    return gauges
