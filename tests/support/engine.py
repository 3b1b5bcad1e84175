"""A fake engine whose answers can be worked out on paper: it repeats the prompt, a word a token.

As a process: python -m support.engine --port P [--prefill S] [--token S] [--slots N]
"""

import argparse
import asyncio
import json
from dataclasses import dataclass

from aiohttp import web

MODEL = "parrot"
EVENTS = {"content-type": "text/event-stream"}


@dataclass
class Seen:
    path: str
    body: dict
    headers: dict

    @property
    def prompt(self):
        return prompt_of(self.body)


_ASKED, _SAID = b"\1ask", b"\1say"


def _ids(mark, words):
    return [int.from_bytes(mark + word.strip().encode()[:500]) for word in words]


def unbroken(body):
    """The request as it first was, and how many words of its answer it goes on from."""
    if body.get("continue_final_message"):
        *messages, partial = body["messages"]
        first = body | {"messages": messages, "continue_final_message": False}
        return first, len(partial["content"].split())
    ids = (body.get("kv_transfer_params") or {}).get("prompt_token_ids") or body.get("prompt")
    if not (isinstance(ids, list) and ids and isinstance(ids[0], int) and ids[0] > 2**24):
        return body, 0
    words = [number.to_bytes(504).lstrip(b"\0") for number in ids]
    asked = [word[4:].decode() for word in words if word.startswith(_ASKED)]
    return body if "messages" in body else body | {"prompt": " ".join(asked)}, len(ids) - len(asked)


def prompt_of(body):
    body, _ = unbroken(body)
    if "messages" in body:
        return str(body["messages"][-1]["content"])
    return str(body.get("prompt", body.get("input", "")))


def prompts_of(body):
    """One for each prompt of a list. A token id is read as a word."""
    prompt = body.get("prompt")
    if not isinstance(prompt, list) or not prompt:
        return [prompt_of(body)]
    each = [prompt] if isinstance(prompt[0], int) else prompt
    return [" ".join(map(str, one)) if isinstance(one, list) else str(one) for one in each]


def is_test(request):
    return request.headers.get("x-request-id") == "crossdock-test"


def event(value):
    return b"data: %b\n\n" % json.dumps(value).encode()


def chunk(text=None, finish=None, chat=True, index=0):
    piece = {"delta": {"content": text}} if chat else {"text": text or ""}
    return {
        "id": "cmpl-1",
        "object": "chat.completion.chunk" if chat else "text_completion",
        "created": 1,
        "model": MODEL,
        "choices": [{"index": index, **piece, "finish_reason": finish}],
    }


def sends(*pieces, then_die=False):
    """A script that streams exactly these bytes, to all but the router's probe requests."""

    async def script(request, body):
        if is_test(request):
            return None
        response = web.StreamResponse(headers=EVENTS)
        await response.prepare(request)
        for piece in pieces:
            await response.write(piece)
            await asyncio.sleep(0.001)  # so that each piece is a read of its own
        if then_die:
            request.transport.abort()
        return response

    return script


def answers(status, value, headers=None):
    async def script(request, body):
        return web.json_response(value, status=status, headers=headers)

    return script


def hangs_up_once(engine):
    async def script(request, body):
        engine.script = None
        request.transport.close()
        await asyncio.Event().wait()

    return script


def _repeat(prompt, body, said):
    """The tokens of the answer, and its finish reason."""
    words, stop = prompt.split()[said:], body.get("stop") or []
    kept = words[: body.get("max_tokens", body.get("max_output_tokens"))]
    finish = "length" if len(kept) < len(words) else "stop"
    for word in [stop] if isinstance(stop, str) else stop:
        if word in kept:
            kept, finish = kept[: kept.index(word)], "stop"
    return [w if n == 0 else f" {w}" for n, w in enumerate(kept, said)], finish


def _logprobs(body, prompt, tokens):
    if "messages" in body:
        scores = [{"token": token, "logprob": -1.0, "bytes": None} for token in tokens]
        return {"content": [score | {"top_logprobs": [score]} for score in scores]}
    if not body.get("echo"):
        return {"tokens": tokens, "token_logprobs": [-1.0] * len(tokens)}
    tokens = prompt.split() + tokens
    return {"tokens": tokens, "token_logprobs": [None] + [-1.0] * (len(tokens) - 1)}


class Engine:
    """Prompts that start with "hold" wait for `release`; those with "reject" get a 400."""

    def __init__(
        self, models=(MODEL,), prefill=0.0, token=0.0, slots=None, prefix="", key=None, context=None
    ):
        self.models, self.context = list(models), context
        self.prefill, self.token = prefill, token
        self.prefix, self.key = prefix, key
        self.seen: list[Seen] = []
        self.tests: list[Seen] = []  # the router's own probe requests
        self.running = self.peak = self.aborted = self.answered = 0
        self.script = None  # takes over every POST unless it returns None
        self.release = asyncio.Event()
        self.awake = asyncio.Event()  # while clear, it accepts connections and answers nothing
        self.awake.set()
        self.port = 0
        self.remember = True
        self._slots = asyncio.Semaphore(slots or 10**6)
        self._runner = None

    async def start(self, host="127.0.0.1", tls=None):
        app = web.Application(client_max_size=2**30)
        self.add_routes(app)
        self._runner = web.AppRunner(
            app, handler_cancellation=True, access_log=None, shutdown_timeout=0.01
        )
        await self._runner.setup()
        await web.TCPSite(self._runner, host, self.port, ssl_context=tls, backlog=16384).start()
        self.port = self._runner.addresses[0][1]
        self.url = f"{'https' if tls else 'http'}://{host}:{self.port}{self.prefix}"
        return self

    def add_routes(self, app):
        app.router.add_get(f"{self.prefix}/health", self.health)
        app.router.add_get(f"{self.prefix}/health_generate", self.health_generate)
        app.router.add_get(f"{self.prefix}/v1/models", self.list_models)
        app.router.add_post(f"{self.prefix}/v1/chat/completions/{{step}}", self.token_api)
        app.router.add_post(f"{self.prefix}/v1/{{route:.+}}", self._post)
        app.router.add_post(f"{self.prefix}/{{route:(de)?tokenize}}", self.tokenizer)

    async def stop(self):
        if self._runner:
            await self._runner.cleanup()
            self._runner = None

    async def health(self, request):
        await self.awake.wait()
        return web.Response()

    async def health_generate(self, request):
        return await self.health(request)

    async def list_models(self, request):
        await self.awake.wait()
        self._check_key(request)
        return web.json_response({"object": "list", "data": [{"id": m} for m in self.models]})

    async def token_api(self, request):
        error = {"message": "Scale-out endpoints are disabled.", "code": 403}
        return web.json_response({"error": error}, status=403)

    async def tokenizer(self, request):
        body = await request.json()
        if request.match_info["route"] == "tokenize":
            return web.json_response({"tokens": _ids(_ASKED, prompt_of(body).split())})
        words = (number.to_bytes(504).lstrip(b"\0")[4:].decode() for number in body["tokens"])
        return web.json_response({"prompt": " ".join(words)})

    def _check_key(self, request):
        if self.key and request.headers.get("authorization") != f"Bearer {self.key}":
            raise web.HTTPUnauthorized(text=f"wrong key {request.headers.get('authorization')}")

    async def _post(self, request):
        self._check_key(request)
        body = await request.json()
        if self.remember:
            headers = {name.lower(): value for name, value in request.headers.items()}
            (self.tests if is_test(request) else self.seen).append(
                Seen(request.path, body, headers)
            )
        self.running += 1
        self.peak = max(self.peak, self.running - is_test(request))
        try:
            await self.awake.wait()
            response = await self.script(request, body) if self.script else None
            if response is None:
                async with self._slots:
                    response = await self.answer(request, body)
            self.answered += not is_test(request)
            return response
        except (asyncio.CancelledError, ConnectionError):
            self.aborted += 1
            raise asyncio.CancelledError from None
        finally:
            self.running -= 1

    def too_long(self, body):
        if self.context and any(len(one.split()) > self.context for one in prompts_of(body)):
            return True
        return prompt_of(body).startswith("reject")

    async def answer(self, request, body):
        prompt, route = prompt_of(body), request.match_info["route"]
        if self.too_long(body):
            error = {"message": "the prompt is too long", "code": "context_length_exceeded"}
            return web.json_response({"error": error}, status=400)
        if prompt.startswith("hold"):
            await self.release.wait()
        if self.prefill:
            await asyncio.sleep(self.prefill)
        if route == "embeddings":
            return web.json_response(self._embeddings(body))
        body, said = unbroken(body)
        prompts = prompts_of(body)
        samples = [
            (one, *_repeat(one, body, said)) for one in prompts for _ in range(body.get("n") or 1)
        ]
        tokens = [token for _, written, _ in samples for token in written]
        read = sum(len(one.split()) for one in prompts) + said
        usage = {"prompt_tokens": read, "completion_tokens": len(tokens)}
        usage["total_tokens"] = read + len(tokens)
        if route == "responses":
            whole, events = self._response(body, tokens, usage)
        else:
            whole, events = self._completion(body, samples, usage)
        if not body.get("stream"):
            if self.token:
                await asyncio.sleep(self.token * len(tokens))
            return web.json_response(whole)
        response = web.StreamResponse(headers=EVENTS)
        await response.prepare(request)
        for number, piece in enumerate(events):
            await response.write(piece)
            if self.token and number < len(tokens):
                await asyncio.sleep(self.token)
        await response.write_eof()
        return response

    def _completion(self, body, samples, usage):
        chat, choices = "messages" in body, []
        for index, (prompt, tokens, finish) in enumerate(samples):
            text = (prompt if body.get("echo") else "") + "".join(tokens)
            piece = {"message": {"role": "assistant", "content": text}} if chat else {"text": text}
            if body.get("logprobs"):
                piece["logprobs"] = _logprobs(body, prompt, tokens)
            choices.append({"index": index, **piece, "finish_reason": finish})
        whole = chunk() | {
            "object": "chat.completion" if chat else "text_completion",
            "model": body["model"],
            "choices": choices,
            "usage": usage,
        }

        def events():
            for index, (prompt, tokens, finish) in enumerate(samples):
                for number, token in enumerate(tokens):
                    piece = chunk(token, chat=chat, index=index)
                    if body.get("logprobs"):
                        piece["choices"][0]["logprobs"] = _logprobs(body, prompt, [token])
                    if body.get("return_token_ids"):
                        piece["choices"][0]["token_ids"] = _ids(_SAID, [token])
                    if body.get("return_token_ids") and not number:
                        words = prompt.split()
                        said = words[: usage["prompt_tokens"] - len(words)]
                        piece["prompt_token_ids"] = _ids(_ASKED, words) + _ids(_SAID, said)
                    yield event(piece)
                yield event(chunk(finish=finish, chat=chat, index=index))
            if (body.get("stream_options") or {}).get("include_usage"):
                yield event(chunk(chat=chat) | {"choices": [], "usage": usage})
            yield b"data: [DONE]\n\n"

        return whole, events()

    def _response(self, body, tokens, usage):
        content = [{"type": "output_text", "text": "".join(tokens), "annotations": []}]
        message = {"id": "m", "type": "message", "role": "assistant", "status": "completed"}
        whole = {
            "id": "resp_engine",
            "object": "response",
            "created_at": 1,
            "model": body["model"],
            "status": "completed",
            "output": [message | {"content": content}],
            "parallel_tool_calls": True,
            "tool_choice": "auto",
            "tools": [],
            "usage": {
                "input_tokens": usage["prompt_tokens"],
                "output_tokens": usage["completion_tokens"],
                "total_tokens": usage["total_tokens"],
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens_details": {"reasoning_tokens": 0},
            },
        }
        place = {"item_id": "m", "output_index": 0, "content_index": 0, "logprobs": []}
        steps = [{"type": "response.output_text.delta", "delta": t, **place} for t in tokens]
        steps.append({"type": "response.completed", "response": whole})
        return whole, [
            b"event: %b\n%b" % (step["type"].encode(), event(step | {"sequence_number": number}))
            for number, step in enumerate(steps)
        ]

    def _embeddings(self, body):
        texts = [body["input"]] if isinstance(body["input"], str) else body["input"]
        data = [
            {"object": "embedding", "index": index, "embedding": [float(len(text)), 0.5]}
            for index, text in enumerate(texts)
        ]
        usage = {"prompt_tokens": len(texts), "total_tokens": len(texts)}
        return {"object": "list", "model": body["model"], "data": data, "usage": usage}


async def _serve(port, **settings):
    engine = Engine(**settings)
    engine.port, engine.remember = port, False
    await engine.start()
    await asyncio.Event().wait()


if __name__ == "__main__":
    import uvloop

    parser = argparse.ArgumentParser()
    for flag, kind in (("--port", int), ("--prefill", float), ("--token", float), ("--slots", int)):
        parser.add_argument(flag, type=kind, default=0)
    uvloop.run(_serve(**vars(parser.parse_args())))
