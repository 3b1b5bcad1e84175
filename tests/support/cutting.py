"""A proxy that stands before an engine and cuts its streams."""

import json
from dataclasses import dataclass, field

import aiohttp
from aiohttp import web

GENERATE = "/inference/v1/generate"
TOKEN_API = ("/v1/chat/completions/render", GENERATE, "/v1/chat/completions/derender")
_GENERATIONS = ("/v1/chat/completions", "/v1/completions", GENERATE)
_FORWARDED_HEADERS = ("Authorization", "Content-Type", "x-request-id")
_NO_TOKEN_API = {
    "message": "Scale-out endpoints are disabled. "
    "Restart vllm serve with --enable-scale-out to enable them.",
    "type": "PermissionDeniedError",
    "param": None,
    "code": 403,
}


@dataclass
class Seen:
    """One POST request as the proxy received it, with the stream events that it passed back."""

    endpoint: str
    path: str
    body: dict
    is_probe: bool
    events: list[bytes] = field(default_factory=list)
    was_cut: bool = False

    @property
    def generates(self):
        """Whether it asks for an answer on behalf of a caller."""
        return self.path in _GENERATIONS and not self.is_probe


class CuttingProxy:
    """One engine behind one or more URLs, which share their settings and their record.

    With `cut_after` set, the next streamed generation loses its connection after that many events.
    A stream with no more events than that passes whole. Either way, `cut_after` is then cleared.
    Without `token_api`, the engine looks like vLLM without `--enable-scale-out`. With
    `every_token`, a generate request loses its `stream_interval`, so that each token is an event.
    """

    def __init__(self, engine_url, *, endpoints=1, token_api=True, every_token=False):
        self._engine_url, self._endpoints = engine_url, endpoints
        self.token_api, self.every_token = token_api, every_token
        self.cut_after = None
        self.seen = []

    async def __aenter__(self):
        # vLLM closes idle connections, and a request on a closed one would be an unplanned cut.
        self._session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(force_close=True))
        app = web.Application(client_max_size=0)
        app.router.add_route("*", "/{path:.*}", self._forward)
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=1)
        await self._runner.setup()
        for _ in range(self._endpoints):
            await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        self.urls = [f"http://{host}:{port}" for host, port in self._runner.addresses]
        return self

    async def __aexit__(self, *exception):
        await self._runner.cleanup()
        await self._session.close()

    async def _forward(self, request):
        raw = await request.read()
        is_probe = request.headers.get("x-request-id") == "crossdock-test"
        seen = Seen(f"http://{request.host}", request.path, json.loads(raw or "{}"), is_probe)
        if request.method == "POST":
            self.seen.append(seen)
        if request.path in TOKEN_API and not self.token_api:
            return web.json_response({"error": _NO_TOKEN_API}, status=403)
        if request.path == GENERATE and self.every_token:
            body = json.loads(raw)
            body["sampling_params"].pop("stream_interval", None)
            raw = json.dumps(body)
        headers = {n: request.headers[n] for n in _FORWARDED_HEADERS if n in request.headers}
        url = self._engine_url + request.path_qs
        async with self._session.request(request.method, url, data=raw, headers=headers) as reply:
            if reply.content_type == "text/event-stream":
                return await self._relay(request, reply, seen)
            content = await reply.read()
            return web.Response(status=reply.status, body=content, content_type=reply.content_type)

    async def _relay(self, request, reply, seen):
        limit = None
        if seen.generates:
            limit, self.cut_after = self.cut_after, None
        response = web.StreamResponse(headers={"Content-Type": reply.content_type})
        try:
            await response.prepare(request)
            while event := await reply.content.readuntil(b"\n\n"):
                if len(seen.events) == limit:
                    seen.was_cut = True
                    request.transport.close()  # What has been written is still delivered.
                    break
                if not event.startswith(b":"):
                    seen.events.append(event)
                await response.write(event)
        except ConnectionResetError:
            pass  # A client may hang up once it has what it needs.
        return response
