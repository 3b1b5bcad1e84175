"""A floor: gRPC in and HTTP out, with no keys, policy, checks, records or backpressure."""

import asyncio
import sys

import grpc
import msgspec
import uvloop

from crossdock.v1 import inference_pb2 as pb
from crossdock.v1 import inference_pb2_grpc
from crossdock_backends.client import Origin


class BareRelay(inference_pb2_grpc.InferenceServicer):
    """The least that a gRPC service can do to relay a call over HTTP."""

    def __init__(self, engine: str) -> None:
        self._origin = Origin(engine)

    def _post(self, request, on_stream=None):
        body = {
            "model": request.model,
            "messages": [{"role": turn.role, "content": turn.content} for turn in request.messages],
            "max_tokens": request.max_tokens,
            "stream": on_stream is not None,
        }
        encoded = msgspec.json.encode(body)
        return self._origin.post("/v1/chat/completions", encoded, "", 60, on_stream)

    async def Generate(self, request, context):
        exchange = self._post(request)
        await exchange.done
        choice = msgspec.json.decode(exchange.body)["choices"][0]
        text = choice["message"]["content"]
        return pb.GenerateResponse(text=text, finish_reason=choice["finish_reason"])

    async def StreamGenerate(self, request, context):
        pieces = asyncio.Queue()
        self._post(request, pieces.put_nowait)
        while True:
            for event in (await pieces.get()).split(b"\n\n")[:-1]:
                if event == b"data: [DONE]":
                    return
                choice = msgspec.json.decode(event[6:])["choices"][0]
                text, finish = choice["delta"]["content"], choice["finish_reason"]
                await context.write(pb.GenerateResponse(text=text, finish_reason=finish))


async def serve(address: str, engine: str) -> None:
    server = grpc.aio.server()
    inference_pb2_grpc.add_InferenceServicer_to_server(BareRelay(engine), server)
    server.add_insecure_port(address)
    await server.start()
    await server.wait_for_termination()


if __name__ == "__main__":
    uvloop.run(serve(*sys.argv[1:]))
