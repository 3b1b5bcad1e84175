"""An engine that costs almost nothing. Its answer repeats the request's ticket number.

Its chunks are vLLM's: a role first, token ids if asked for, and `stream_interval` tokens in each.
"""

import asyncio
import functools
import json
import re
from collections.abc import Iterator

import httptools

MODEL = "echo"
_TICKET = re.compile(rb"ticket-\d+")
_STREAM = re.compile(rb'"stream": ?true')
_TOKENS = re.compile(rb'"max_tokens": ?(\d+)')
_INTERVAL = re.compile(rb'"stream_interval": ?(\d+)')
_WANTS_IDS = re.compile(rb'"return_token_ids": ?true')
_START = b'{"id":"chatcmpl-8f14e45fceea167a5a36dedd4bea2543","created":1766620800,"model":"echo",'
_USAGE = b'"usage":{"prompt_tokens":%d,"completion_tokens":%d,"total_tokens":%d}}'
_ANSWER = (
    _START + b'"object":"chat.completion","choices":[{"index":0,"message":{"role":"assistant",'
    b'"content":"%b%b"},"logprobs":null,"finish_reason":"stop"}],'
) + _USAGE
_CHUNK = b"data: " + _START + b'"object":"chat.completion.chunk",'
_OPENING = (
    _CHUNK + b'"choices":[{"index":0,"delta":{"role":"assistant","content":""},"logprobs":null,'
    b'"finish_reason":null}],"prompt_token_ids":%b}\n\n'
)
_DELTA = (
    _CHUNK + b'"choices":[{"index":0,"delta":{"content":"%b"},"logprobs":null,'
    b'"finish_reason":%b,"token_ids":%b}]}\n\n'
)
_MODELS = json.dumps({"object": "list", "data": [{"id": MODEL, "object": "model"}]}).encode()


def _whole_answer(ticket: bytes, tokens: int, prompt: int = 230) -> bytes:
    return _ANSWER % (ticket, b" word" * (tokens - 1), prompt, tokens, prompt + tokens)


def _max_tokens(body: bytes) -> int:
    return int(found[1]) if (found := _TOKENS.search(body)) else 41


def _framed(data: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(data), data)


@functools.cache
def _prompt_ids(count: int) -> bytes:
    return b"[%b]" % b",".join(b"%d" % (n * 7919 % 50_000) for n in range(count))


@functools.cache
def _words(tokens: int, interval: int, wants_ids: bool) -> list[bytes]:
    # LiteLLM ends a stream that keeps repeating one chunk.
    words = [(b" words", b"4339") if n % 2 else (b" word", b"3492") for n in range(tokens)]
    chunks = []
    for start in range(0, tokens, interval):
        texts, ids = zip(*words[start : start + interval], strict=True)
        listed = b"[%b]" % b",".join(ids) if wants_ids else b"null"
        chunks.append(_framed(_DELTA % (b"".join(texts), b"null", listed)))
    return chunks


class EchoEngine:
    """A fake engine that sends each stream one chunk every `pace` seconds."""

    def __init__(self) -> None:
        self.pace = 0.01
        self.streams: dict[_Connection, None] = {}
        self.paths: set[bytes] = set()

    async def start(self) -> None:
        self._server = await asyncio.get_running_loop().create_server(
            lambda: _Connection(self), "127.0.0.1", 0, backlog=16384
        )
        self.port = self._server.sockets[0].getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        self._ticker = asyncio.create_task(self._tick())

    def stop(self) -> None:
        self._ticker.cancel()
        self._server.close()

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(self.pace)
            for connection in list(self.streams):
                connection.send_next()


class _Connection(asyncio.Protocol):
    def __init__(self, engine: EchoEngine) -> None:
        self._engine = engine
        self._parser = httptools.HttpRequestParser(self)
        self._path = self._body = self._ending = b""
        self._chunks: Iterator[bytes] = iter(())

    def connection_made(self, transport) -> None:
        self._transport = transport

    def connection_lost(self, exc) -> None:
        self._engine.streams.pop(self, None)

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._transport.close()  # SMG first asks whether the engine speaks gRPC

    def on_url(self, piece: bytes) -> None:
        self._path += piece

    def on_body(self, piece: bytes) -> None:
        self._body += piece

    def on_message_complete(self) -> None:
        path, body = self._path, self._body
        self._path = self._body = b""
        if path.endswith(b"/render"):
            self._respond(b"403 Forbidden", b"{}")
        elif ticket := _TICKET.search(body):
            self._engine.paths.add(path)
            if _STREAM.search(body):
                self._open_stream(ticket[0], body)
            else:
                self._respond(b"200 OK", _whole_answer(ticket[0], _max_tokens(body)))
        elif path.endswith((b"/health", b"/v1/models")):
            self._respond(b"200 OK", _MODELS)
        elif path.endswith(b"/chat/completions"):  # a probe, whose partial answer is one token
            continues = b"continue_final_message" in body
            self._respond(b"200 OK", _whole_answer(b"", 41, 230 + continues))
        else:
            self._respond(b"404 Not Found", b"{}")

    def _respond(self, status: bytes, body: bytes) -> None:
        self._transport.write(
            b"HTTP/1.1 %b\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n%b"
            % (status, len(body), body)
        )

    def _open_stream(self, ticket: bytes, body: bytes) -> None:
        tokens = _max_tokens(body)
        interval = int(found[1]) if (found := _INTERVAL.search(body)) else 1
        wants_ids = bool(_WANTS_IDS.search(body))
        prompt = 230 if len(body) < 4096 else len(body) // 4
        prompt_ids, ids = (_prompt_ids(prompt), b"[2]") if wants_ids else (b"null", b"null")
        usage = _CHUNK + b'"choices":[],' + _USAGE % (prompt, tokens, prompt + tokens) + b"\n\n"
        last = _DELTA % (b"", b'"stop"', ids) + (usage if b"include_usage" in body else b"")
        self._chunks = iter(_words(tokens - 1, interval, wants_ids))
        self._ending = _framed(last + b"data: [DONE]\n\n") + b"0\r\n\r\n"
        self._transport.write(
            b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n"
            b"transfer-encoding: chunked\r\n\r\n"
            + _framed(_OPENING % prompt_ids + _DELTA % (ticket, b"null", ids))
        )
        self._engine.streams[self] = None

    def send_next(self) -> None:
        if (chunk := next(self._chunks, None)) and not self._transport.is_closing():
            self._transport.write(chunk)
            return
        del self._engine.streams[self]
        if not self._transport.is_closing():
            self._transport.write(self._ending)
