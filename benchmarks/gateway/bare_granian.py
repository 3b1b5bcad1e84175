"""A floor: the least that a relay built on the granian and pyqwest libraries can cost."""

import os

import pyqwest

_ENGINE = os.environ["ENGINE"]
_client = pyqwest.Client()


async def relay(scope, protocol) -> None:
    body, headers = await protocol(), {"content-type": "application/json"}
    if b'"stream": true' not in body:
        answer = await _client.post(_ENGINE + scope.path, headers, body)
        protocol.response_bytes(answer.status, list(headers.items()), answer.content)
        return
    async with _client.stream("POST", _ENGINE + scope.path, headers, body) as answer:
        stream = protocol.response_stream(answer.status, [("content-type", "text/event-stream")])
        async for chunk in answer.content:
            await stream.send_bytes(bytes(chunk))
