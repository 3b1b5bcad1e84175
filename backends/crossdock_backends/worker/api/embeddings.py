"""`/v1/embeddings`."""

import base64
from typing import TYPE_CHECKING

from aiohttp import web

from crossdock_backends.worker.api import bodies, prompts
from crossdock_backends.worker.api.generation import Json, json_response
from crossdock_backends.worker.embedder import Passage
from crossdock_backends.worker.engine import Engine
from crossdock_backends.worker.runner import Floats

if TYPE_CHECKING:
    from crossdock_backends.worker.loading import Model


class EmbeddingCall:
    """One embedding request, and the shape of its answer."""

    def __init__(self, model: "Model", fields: Json) -> None:
        self._body = body = bodies.parse(fields, bodies.EmbeddingBody)
        if body.dimensions not in (None, model.width):
            raise bodies.unsupported("dimensions", f"this model's vectors have {model.width}")
        self._passages = [
            Passage(prompts.tokenize(model, text, "input"), body.priority)
            for text in prompts.split_texts(body.input, "input")
        ]
        for passage in self._passages:
            prompts.check_length(model, len(passage.tokens), 0, "input")

    async def answer(self, engine: Engine[Passage, Floats]) -> web.Response:
        with engine.submit(self._passages) as results:
            vectors = {passage: vector async for passage, vector in results}
        tokens = sum(len(passage.tokens) for passage in self._passages)
        data = [
            {"object": "embedding", "index": index, "embedding": self._encode(vectors[passage])}
            for index, passage in enumerate(self._passages)
        ]
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return json_response(
            {"object": "list", "model": self._body.model, "data": data, "usage": usage}
        )

    def _encode(self, vector: Floats) -> object:
        if self._body.encoding_format == "base64":
            return base64.b64encode(vector.astype("<f4").tobytes()).decode()
        return vector.tolist()
