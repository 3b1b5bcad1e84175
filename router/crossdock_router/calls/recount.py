"""Asks the engine to count the tokens of a call that ended without the engine's own usage.

A caller who hangs up gets no usage, and controls how far its bytes understate its tokens. So the
call's row waits here, for a moment, until the engine has tokenized the prompt and the output.
"""

import asyncio
from collections import Counter
from typing import Any

import msgspec

from crossdock_backends.failures import EngineFailure
from crossdock_backends.routes import PATHS
from crossdock_backends.token_api import count_ids
from crossdock_backends.usage import MAX_BELIEVED_TOKENS, Tokens
from crossdock_router import limits
from crossdock_router.background import Background
from crossdock_router.calls.history import Estimate
from crossdock_router.calls.prompt_size import text_and_media_tokens
from crossdock_router.calls.recorder import Recorder
from crossdock_router.calls.request import Request
from crossdock_router.calls.tokenizing import ids_in, prompt_fields, text_fields
from crossdock_router.fleet.endpoint import Endpoint
from crossdock_router.telemetry.completion import Completion, usd_of

_TIMEOUT_SECONDS = 10.0
_PENDING_BYTES_PER_TENANT = 32 * limits.MIB
_BYTES_PER_CALL = 64 * 1024  # so that a tenant has at most 512 calls waiting here


class Recounter:
    """Corrects the estimated counts of ended calls, and then records them."""

    def __init__(self, recorder: Recorder, background: Background) -> None:
        self._recorder, self._background = recorder, background
        self._pending_bytes: Counter[str] = Counter()
        self._ratios: dict[str, float] = {}
        """By tenant: the true tokens for each estimated one, in its last recounted prompt."""

    def record(self, row: Completion, request: Request, estimate: Estimate) -> None:
        if estimate.attempt.discarded or "tokenize" not in estimate.endpoint.features:
            self._recorder.add(row)
        elif self._pending_bytes[request.tenant] < _PENDING_BYTES_PER_TENANT:
            self._pending_bytes[request.tenant] += len(request.body) + _BYTES_PER_CALL
            task = self._background.start(self._recount(row, request, estimate))
            self._recorder.awaited.add(task)
            task.add_done_callback(self._recorder.awaited.discard)
        else:
            self._record(row, estimate, None, 0)

    async def _recount(self, row: Completion, request: Request, estimate: Estimate) -> None:
        prompt, output = None, 0
        try:
            async with asyncio.timeout(_TIMEOUT_SECONDS):
                if estimate.output_text:
                    output = await _count_text(request, estimate, estimate.output_text)
                if estimate.includes_prompt:
                    prompt = await _count_prompt(request, estimate)
                    self._ratios[request.tenant] = prompt / max(1, request.prompt_tokens)
        except (EngineFailure, TimeoutError, ValueError, RecursionError):
            pass  # the estimate stands
        finally:
            self._pending_bytes[request.tenant] -= len(request.body) + _BYTES_PER_CALL
            self._record(row, estimate, prompt, output)

    def _record(self, row: Completion, estimate: Estimate, prompt: int | None, output: int) -> None:
        if prompt is None:
            ratio = max(1.0, self._ratios.get(row.tenant, 1.0)) if estimate.includes_prompt else 1.0
            prompt = min(int(row.prompt_tokens * ratio), MAX_BELIEVED_TOKENS)
        row.prompt_tokens = prompt
        if output:
            row.completion_tokens = max(output, estimate.min_output_tokens)
        estimate.attempt.tokens = Tokens(row.prompt_tokens, row.completion_tokens)
        if row.usd is not None:
            row.usd = usd_of(row.attempts)
        self._recorder.add(row)


async def _count_prompt(request: Request, estimate: Estimate) -> int:
    if "token_ids" in request.needs:
        return request.prompt_tokens  # which is exact
    fields = request.fields
    text, media_tokens = text_and_media_tokens(fields.prompt_json(request.route))
    endpoint = estimate.endpoint
    # To tokenize a chat with media, the engine would fetch and decode the media again.
    if request.route == "chat" and "tokenize_chat" in endpoint.features and not media_tokens:
        model = endpoint.names.get(request.model, request.model)
        return await _count(request, endpoint, prompt_fields(request.body, {"model": model}))
    others = fields.tools, fields.functions, fields.instructions, fields.chat_template_kwargs
    text += b" ".join(others).decode(errors="replace")
    return media_tokens + await _count_text(request, estimate, text)


async def _count_text(request: Request, estimate: Estimate, text: str) -> int:
    endpoint = estimate.endpoint
    return await _count(request, endpoint, text_fields(endpoint, request.model, text))


async def _count(request: Request, endpoint: Endpoint, fields: dict[str, Any]) -> int:
    body = msgspec.json.encode(fields)
    headers = f"x-request-id: {request.id}\r\n{endpoint.origin.probe_headers}"
    exchange = await endpoint.origin.fetch(PATHS["tokenize"], body, headers, _TIMEOUT_SECONDS)
    if exchange.status != 200:
        raise EngineFailure(f"The engine answered {exchange.status}.")
    return count_ids(ids_in(exchange.body))
