"""Fakes of vLLM 0.35 and SGLang 1.0, written from what their servers' source does.

Each has one slot, so that the order of its queue shows.
"""

import asyncio
import contextlib
import itertools

from aiohttp import web

from support.engine import EVENTS, Engine, chunk, event, prompt_of, prompts_of

DONE = b"data: [DONE]\n\n"


class _Vendor(Engine):
    """A prompt that starts with "fail" or "abort" ends that way after its first word."""

    owner: str

    def __init__(self, priority_scheduling=False, metrics=True, context=8192, **settings):
        super().__init__(context=context, **settings)
        self.priority_scheduling, self.metrics_on = priority_scheduling, metrics
        self.dead = False
        self.started = []  # prompts, in the order in which they got the slot
        self.waiting = {}  # each request's priority, by its rank
        self.active = []  # the priority of the one that has the slot
        self.siblings = 0  # sequences beyond each request's first, which wait for the slot too
        self._arrivals = itertools.count()
        self._changed = asyncio.Event()

    def add_routes(self, app):
        super().add_routes(app)
        if self.metrics_on:
            app.router.add_get("/metrics", self._metrics)

    async def health(self, request):
        await self.awake.wait()
        return web.Response(status=503 if self.dead else 200)

    async def list_models(self, request):
        await self.awake.wait()
        card = {"object": "model", "owned_by": self.owner, "parent": None}
        card["max_model_len"] = self.context
        cards = [card | {"id": name, "root": name} for name in self.models]
        return web.json_response({"object": "list", "data": cards})

    async def answer(self, request, body):
        prompt = prompt_of(body)
        if (refusal := self.refusal(body)) is not None:
            return refusal
        siblings = len(prompts_of(body)) * (body.get("n") or 1) - 1
        self.siblings += siblings
        try:
            async with self._slot(body.get("priority")):
                self.started.append(prompt)
                if prompt.startswith(("fail", "abort")):
                    return await self._end_badly(request, body, prompt.split()[0])
                return await super().answer(request, body)
        finally:
            self.siblings -= siblings

    @contextlib.asynccontextmanager
    async def _slot(self, priority):
        rank = (self.order(priority) if self.priority_scheduling else 0, next(self._arrivals))
        self.waiting[rank] = priority
        try:
            while self.active or rank != min(self.waiting):
                await self._changed.wait()
        finally:
            del self.waiting[rank]
            self._announce()
        self.active.append(priority)
        try:
            yield
        finally:
            self.active.clear()
            self._announce()

    def _announce(self):
        self._changed.set()
        self._changed = asyncio.Event()

    async def _end_badly(self, request, body, how):
        if not body.get("stream"):
            if how == "fail":
                return self.error_response("the device failed", 500)
            choice = {"index": 0, "message": {"content": how}, "finish_reason": "abort"}
            return web.json_response({"object": "chat.completion", "choices": [choice]})
        last = {"error": self.error("the device failed", 500)}
        last = last if how == "fail" else chunk(finish="abort")
        return web.Response(body=event(chunk(how)) + event(last) + DONE, headers=EVENTS)

    async def _metrics(self, request):
        return web.Response(text="".join(f"{name} {value:.1f}\n" for name, value in self.gauges()))


class Vllm(_Vendor):
    owner = "vllm"

    def order(self, priority):
        return priority or 0

    def refusal(self, body):
        if body["model"] not in self.models:
            return self.error_response(f"The model `{body['model']}` does not exist.", 404)
        if body.get("stream_options") and not body.get("stream"):
            return self.error_response("stream_options needs a stream", 400)
        if body.get("priority") and not self.priority_scheduling:  # as older releases do
            return self.error_response("priority scheduling is off", 400)
        if self.too_long(body):
            return self.error_response("the prompt is too long", 400)
        return None

    def error(self, message, status):
        kind = {400: "BadRequestError", 404: "NotFoundError"}.get(status, "InternalServerError")
        return {"message": message, "type": kind, "param": None, "code": status}

    def error_response(self, message, status):
        return web.json_response({"error": self.error(message, status)}, status=status)

    def gauges(self):
        labels = f'engine="0",model_name="{self.models[0]}"'
        yield f"vllm:num_requests_running{{{labels}}}", len(self.active)
        waiting = len(self.waiting) + self.siblings
        yield f"vllm:num_requests_waiting{{{labels}}}", waiting
        yield f'vllm:num_requests_waiting_by_reason{{{labels},reason="capacity"}}', waiting
        yield f"vllm:kv_cache_usage_perc{{{labels}}}", len(self.active) / 2


class Sglang(_Vendor):
    owner = "sglang"

    def __init__(self, **settings):
        super().__init__(**settings)
        self.stepping = asyncio.Event()  # while clear, the model is in one long step
        self.stepping.set()
        self.model_lists = 0

    async def health_generate(self, request):
        await self.stepping.wait()  # it answers only once the model has produced something
        return await self.health(request)

    async def list_models(self, request):
        self.model_lists += 1
        return await super().list_models(request)

    def order(self, priority):
        return float("inf") if priority is None else -priority

    def refusal(self, body):
        # As with --abort-on-priority-when-disabled.
        if body.get("priority") is not None and not self.priority_scheduling:
            return self.error_response("priority is disabled", 503)
        if self.too_long(body):
            return self.error_response("the prompt is too long", 400)
        return None

    def error(self, message, status):
        return {
            "object": "error",
            "message": message,
            "type": "Error",
            "param": None,
            "code": status,
        }

    def error_response(self, message, status):
        return web.json_response(self.error(message, status), status=status)  # with no wrapper

    def gauges(self):
        usual = f'model_name="{self.models[0]}",pp_rank="0",tp_rank="0"'
        total = f'{usual},priority=""' if self.priority_scheduling else usual
        waiting = [*self.waiting.values(), *self.active * self.siblings]
        queues = {"num_running_reqs": self.active, "num_queue_reqs": waiting}
        for name, priorities in queues.items():
            yield f"sglang:{name}{{{total}}}", len(priorities)
            for level in set(priorities) if self.priority_scheduling else ():
                yield f'sglang:{name}{{{usual},priority="{level}"}}', priorities.count(level)
        yield f"sglang:token_usage{{{total}}}", len(self.active) / 2
