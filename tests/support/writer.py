"""A fake that writes as vLLM does, token by token, and can go on from a partial answer.

Its answer is the last user message, or for "write N ..." N words that depend on the whole message.
Tokens are up to four letters or one byte, so most other characters take several. It has vLLM's
token API, stop strings, merged chunks, a finite cache and a cost for prefill. Like vLLM's, its
reasoning and tool parsers hold back what may be a marker, and know nothing of the prompt.

As a process: python -m support.writer --port P [--token S] [--read S] [--cache TOKENS]
"""

import argparse
import asyncio
import random
import re
import time
import uuid
from collections import OrderedDict
from dataclasses import dataclass, field

from aiohttp import web

from support.engine import EVENTS, Engine, event, is_test

_MARKERS = [b"<think>", b"</think>", b"<call>", b"</call>", b"<user>", b"<assistant>", b"<end>"]
_TOKEN = re.compile(b"|".join(_MARKERS) + rb"| ?[A-Za-z]{1,4}|.", re.DOTALL)
_END = _MARKERS.index(b"<end>")
_BLOCK = 16
_WORDS = ["port", "ship", "dock", "tide", "mast", "rope", "keel", "bay", "sea", "oar"]


def encode(data):
    return [
        _MARKERS.index(token) if token in _MARKERS else int.from_bytes(b"\x01" + token)
        for token in _TOKEN.findall(data)
    ]


def decode(ids):
    return b"".join(
        _MARKERS[i] if i < len(_MARKERS) else i.to_bytes(6).lstrip(b"\0")[1:] for i in ids
    )


def answer_to(question):
    if not (found := re.match(r"write (\d+)", question)):
        return question
    return " ".join(random.Random(question).choices(_WORDS, k=int(found[1])))


@dataclass
class Generation:
    """One request's answer, as the chunks' choices. No time passes here."""

    body: dict
    by_ids: bool = True
    parses: bool = True
    shouts: bool = False  # as a model with other weights would
    prompt: list = field(init=False)
    written: int = 0
    cached: int | None = None  # once the prompt has been read
    times: list = field(default_factory=list)  # when a `Writer` had each token of a stream

    def __post_init__(self):
        body, self.chat = self.body, "messages" in self.body
        given = (body.get("kv_transfer_params") or {}).get("prompt_token_ids")
        if not self.chat:
            prompt = body["prompt"]
            self.prompt = prompt if isinstance(prompt, list) else encode(prompt.encode())
        elif given and self.by_ids:
            self.prompt = given
        else:
            trim = str.strip if self.by_ids else str  # as many templates do, but not in SGLang
            text = "".join(f"<{m['role']}>{trim(m['content'])}<end>" for m in body["messages"])
            goes_on = body.get("continue_final_message")
            text = text.removesuffix("<end>") if goes_on else text + "<assistant>"
            self.prompt = encode(text.encode())
        context, _, self.before = decode(self.prompt).rpartition(b"<assistant>")
        self.question = question = context.rpartition(b"<user>")[2].removesuffix(b"<end>").decode()
        whole = answer_to(question.replace("[", "<").replace("]", ">"))
        whole = (whole.upper() if self.shouts else whole).encode()
        rest = whole[len(self.before) :] if whole.startswith(self.before) else b" LOST THE THREAD"
        self._ids = [*encode(rest), _END]

    def usage(self, cached=0):
        usage = {"prompt_tokens": len(self.prompt), "completion_tokens": self.written}
        usage["total_tokens"] = len(self.prompt) + self.written
        return usage | {"prompt_tokens_details": {"cached_tokens": cached}}

    def steps(self):
        """For each token: its id, the new text of each field, and the finish and stop reasons."""
        body, text, sent = self.body, "", 0
        stops = [body["stop"]] if isinstance(body.get("stop"), str) else body.get("stop") or []
        keeps_stop = body.get("include_stop_str_in_output")
        lag = 0 if keeps_stop else max(map(len, stops), default=1) - 1
        # As vLLM's detokenizer does, it writes a prompt out again if that ends inside a character.
        whole = decode(self.prompt)
        pending = whole if whole.decode(errors="replace").endswith("\ufffd") else b""
        parser = _Parser(self.chat and (self.parses or bool(body.get("tools"))))
        for token in self._ids:
            self.written += 1
            finish = "length" if self.written == body.get("max_tokens") else None
            stop = None
            if token == _END:
                finish = "stop"
            else:
                pending += decode([token])
                if not pending.decode(errors="replace").endswith("\ufffd"):
                    text, pending = text + pending.decode(errors="replace"), b""
            if found := [(text.find(s) + len(s), s) for s in stops if s in text]:
                (end, stop), finish = min(found), "stop"
                text = text[: end if keeps_stop else end - len(stop)]
            upto = len(text) if finish else max(sent, len(text) - lag)
            delta, sent = parser.feed(text[sent:upto], bool(finish)), upto
            if finish == "stop" and parser.calls:
                finish = "tool_calls"
            yield token, delta, finish, stop
            if finish:
                return

    def choice(self, steps, key="delta"):
        delta = {}
        for _, piece, _, _ in steps:
            for name, value in piece.items():
                delta[name] = delta[name] + value if name in delta else value
        _, _, finish, stop = steps[-1]
        choice = {"index": 0, "logprobs": None, "finish_reason": finish, "token_ids": None}
        choice = ({key: delta} if self.chat else {"text": delta.get("content", "")}) | choice
        if finish:
            choice["stop_reason"] = stop
        if self.body.get("return_token_ids") and self.by_ids:
            choice["token_ids"] = [step[0] for step in steps]
        if self.body.get("logprobs"):
            names = [decode([step[0]]).decode(errors="replace") for step in steps]
            entries = [{"token": name, "logprob": -len(name)} for name in names]
            choice["logprobs"] = {"content": entries}
        return choice

    def whole(self):
        choice = self.choice(list(self.steps()), "message")
        if self.chat:
            message = choice["message"]
            for call in message.get("tool_calls", ()):
                del call["index"]
            empty = None if message.keys() - {"content"} else ""
            choice["message"] = {"role": "assistant", "content": empty} | message
        return choice

    def stream(self):
        """Chunks' own fields. Between them comes None for each token that takes its time."""
        wants_ids = self.body.get("return_token_ids") and self.by_ids
        ids = {"prompt_token_ids": self.prompt if wants_ids else None}
        if self.chat:
            opening = {"index": 0, "delta": {"role": "assistant", "content": ""}}
            yield {"choices": [opening | {"logprobs": None, "finish_reason": None}]} | ids
        steps, first = [], True
        for step in self.steps():
            yield None
            steps.append(step)
            if first or step[2] or len(steps) >= self.body.get("stream_interval", 1):
                choice = self.choice(steps)
                has_news = any(s[1] for s in steps) or step[2] or wants_ids or choice["logprobs"]
                if has_news:
                    yield {"choices": [choice | (ids if first and not self.chat else {})]}
                steps, first = [], False


class TokenGeneration(Generation):
    """A request to the token API's generate route, whose choices have no text."""

    def choice(self, steps, key="delta"):
        choice = super().choice(steps, key)
        del choice["text"]
        if self.body.get("logprobs"):
            choice["logprobs"] = {"content": [{"token_id": step[0]} for step in steps]}
        return choice

    def stream(self):
        for piece in super().stream():
            if piece is not None:
                piece["choices"][0].pop("prompt_token_ids", None)
            yield piece


class _Parser:
    """Splits text into reasoning, content and tool calls. A call comes out once it is whole."""

    def __init__(self, active):
        self._active, self._field = active, "content"
        self._buffer, self.calls = "", 0

    def feed(self, text, last):
        if not self._active:
            return {"content": text} if text else {}
        if not self._buffer and self._field != "call" and "<" not in text:
            return {self._field: text} if text else {}
        self._buffer += text
        delta = {}
        while self._buffer:
            marker = re.search("</?think>|</?call>", self._buffer)
            cut = marker.start() if marker else len(self._buffer)
            if not (marker or last) and (start := re.search("</?[a-z]*$", self._buffer)):
                cut = start.start()
            if self._field == "call" and not marker:
                break
            piece, self._buffer = (
                self._buffer[:cut],
                self._buffer[marker.end() if marker else cut :],
            )
            if self._field == "call":
                function = {"name": "tool", "arguments": piece}
                call = {"index": self.calls, "id": f"call{self.calls}", "type": "function"}
                delta.setdefault("tool_calls", []).append(call | {"function": function})
                self.calls += 1
            elif piece:
                delta[self._field] = delta.get(self._field, "") + piece
            if not marker:
                break
            self._field = {"<think>": "reasoning", "<call>": "call"}.get(marker[0], "content")
        return delta


class Writer(Engine):
    """`cuts` are the numbers of tokens after which its next streams break off."""

    def __init__(
        self, read=0.0, cache=10**6, by_ids=True, scale_out=True, parses=True, root=None, **settings
    ):
        """`parses` is its reasoning parser. Any other `root` is another model, which shouts."""
        super().__init__(**settings)
        self.read, self.by_ids, self.parses, self.root = read, by_ids, parses, root
        self.scale_out = scale_out and by_ids
        self.version, self.defaults = "default", {}
        self.shouts = root is not None
        self.cuts = []
        self.stalls = False  # a cut is silence, and not a closed connection
        self.tokens_written = self.tokens_read = 0
        self._blocks, self._most_blocks = OrderedDict(), cache // _BLOCK

    def add_routes(self, app):
        super().add_routes(app)
        app.router.add_post(f"{self.prefix}/inference/v1/{{route:generate}}", self._post)

    async def list_models(self, request):
        await self.awake.wait()
        cards = [{"id": name, "root": self.root or "org/parrot"} for name in self.models]
        return web.json_response({"object": "list", "data": cards})

    async def tokenizer(self, request):
        body = await request.json()
        if request.match_info["route"] == "detokenize":
            return web.json_response({"prompt": decode(body["tokens"]).decode(errors="replace")})
        text = body.get("content", body.get("prompt"))
        return web.json_response(
            {"tokens": encode(text.encode()) if text else Generation(body).prompt}
        )

    async def token_api(self, request):
        if not self.scale_out:
            return await super().token_api(request)
        body = await request.json()
        if request.match_info["step"] == "derender":
            return web.json_response(self._derender(body))
        prompt = Generation(body).prompt
        sampling = {"max_tokens": 10**6 - len(prompt)} | self.defaults
        sampling |= {
            name: body[name] for name in ("max_tokens", "stop", "logprobs") if name in body
        }
        own = {"request_id": uuid.uuid4().hex, "token_ids": prompt, "sampling_params": sampling}
        passed = ("model", "priority", "cache_salt")
        return web.json_response(own | {name: body[name] for name in passed if name in body})

    def _derender(self, body):
        generated, asked = body["generate_response"], body["chat_request"]
        (given,) = generated["choices"]
        generation = Generation(asked | {"max_tokens": len(given["token_ids"])}, parses=self.parses)
        generation._ids = given["token_ids"]
        choice = generation.whole()
        assert generation.written == len(given["token_ids"]), "generation ran past a stop string"
        cached = (generated["usage"] or {}).get("prompt_tokens_details") or {}
        usage = self._usage(generation, cached.get("cached_tokens", 0))
        head = {"id": generated["request_id"], "created": 1, "model": body["model"]}
        ids = {"prompt_token_ids": generation.prompt} if asked.get("return_token_ids") else {}
        return head | {"object": "chat.completion", "choices": [choice], "usage": usage} | ids

    def _usage(self, generation, cached):
        counts_reasoning = self.parses and self.by_ids and generation.chat
        details = {"completion_tokens_details": {"reasoning_tokens": 0}} if counts_reasoning else {}
        return generation.usage(cached) | details

    def generation(self, body):
        if "token_ids" not in body:
            return Generation(body, self.by_ids, self.parses, self.shouts)
        flags = {name: body.get(name) for name in ("model", "stream", "stream_options")}
        asked = body["sampling_params"] | flags | {"prompt": body["token_ids"]}
        return TokenGeneration(asked | {"return_token_ids": True}, shouts=self.shouts)

    async def answer(self, request, body):
        return await self.write(request, self.generation(body))

    def _with_version(self, piece, generation):
        if generation.body.get("return_weight_versions") or type(generation) is TokenGeneration:
            for choice in piece["choices"]:
                if choice["finish_reason"]:
                    wrote = dict.fromkeys((generation.first_version, self.version))
                    choice["weight_versions"] = [{"version": version} for version in wrote]
        return piece

    async def write(self, request, generation):
        body, generation.first_version = generation.body, self.version
        head = {"id": uuid.uuid4().hex, "created": random.randrange(10**9), "model": body["model"]}
        generation.cached = cached = (
            0 if is_test(request) else await self.read_prompt(generation.prompt)
        )
        if not body.get("stream"):
            choice = generation.whole()
            await asyncio.sleep(self.token * generation.written)
            self.tokens_written += 0 if is_test(request) else generation.written
            kind = "chat.completion" if generation.chat else "text_completion"
            whole = head | {"object": kind, "choices": [choice]}
            if generation.chat and body.get("return_token_ids"):
                whole["prompt_token_ids"] = generation.prompt
            whole["usage"] = self._usage(generation, cached)
            return web.json_response(self._with_version(whole, generation))
        head["object"] = "chat.completion.chunk" if generation.chat else "text_completion"
        cut = self.cuts.pop(0) if self.cuts and not is_test(request) else None
        response = web.StreamResponse(headers=EVENTS)
        await response.prepare(request)
        due, at = [], time.monotonic()  # it wakes for each chunk, since a timer a token is costly

        def count(times):
            generation.times += times
            self.tokens_written += 0 if is_test(request) else len(times)
            due.clear()

        try:
            for piece in generation.stream():
                if piece is None and (cut is None or generation.written <= cut):
                    due.append(at)
                    at += self.token
                    continue
                if due:
                    await asyncio.sleep(due[-1] - time.monotonic())
                    count([*due[:-1], time.monotonic()])
                if piece is None:
                    await (asyncio.Event().wait() if self.stalls else asyncio.sleep(0.01))
                    request.transport.abort()
                    return response
                await response.write(event(head | self._with_version(piece, generation)))
        finally:
            count([then for then in due if then <= time.monotonic()])
            self._cache(generation.prompt + generation._ids[: len(generation.times)])
        if (body.get("stream_options") or {}).get("include_usage"):
            usage = self._usage(generation, cached)
            await response.write(event(head | {"choices": [], "usage": usage}))
        await response.write_eof(b"data: [DONE]\n\n")
        return response

    async def read_prompt(self, ids):
        cached = self._cache(ids)
        self.tokens_read += len(ids) - cached
        await asyncio.sleep(self.prefill + self.read * (len(ids) - cached))
        return cached

    def _cache(self, ids):
        """The tokens that were cached. Afterwards all whole blocks are."""
        chain, hits, keys = 0, 0, []
        for start in range(0, len(ids) - _BLOCK + 1, _BLOCK):
            keys.append(chain := hash((chain, *ids[start : start + _BLOCK])))
            hits += hits == len(keys) - 1 and chain in self._blocks
        for key in reversed(keys):  # so that an end is evicted before its start
            self._blocks[key] = None
            self._blocks.move_to_end(key)
        while len(self._blocks) > self._most_blocks:
            self._blocks.popitem(last=False)
        return hits * _BLOCK


async def _serve(port, **settings):
    engine = Writer(**settings)
    engine.port, engine.remember = port, False
    await engine.start()
    await asyncio.Event().wait()


if __name__ == "__main__":
    import uvloop

    parser = argparse.ArgumentParser()
    parser.add_argument("--port", type=int)
    parser.add_argument("--cache", type=int, default=10**6)
    for flag in ("--prefill", "--token", "--read"):
        parser.add_argument(flag, type=float, default=0)
    uvloop.run(_serve(**vars(parser.parse_args())))
