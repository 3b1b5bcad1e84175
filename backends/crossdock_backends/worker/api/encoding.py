"""The routes of a model that only encodes: `/v1/embeddings`, and `/v1/rerank` in vLLM's shape."""

import base64
import uuid
from abc import ABC, abstractmethod

from aiohttp import web

from crossdock_backends.worker.api import bodies, prompts
from crossdock_backends.worker.api.generation import Json, json_response
from crossdock_backends.worker.embedder import Passage
from crossdock_backends.worker.engine import Engine
from crossdock_backends.worker.loading import Model
from crossdock_backends.worker.runner import Floats


class EncodingCall(ABC):
    """One request whose passages each give a vector."""

    body: bodies.Body
    passages: list[Passage]

    @abstractmethod
    def fields(self, vectors: list[Floats]) -> Json:
        """The route's own fields of the answer."""

    async def answer(self, request: web.Request, engine: Engine[Passage, Floats]) -> web.Response:
        with engine.submit(self.passages) as results:
            vectors = {passage: vector async for passage, vector in results}
        tokens = sum(len(passage.tokens) for passage in self.passages)
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        own = self.fields([vectors[passage] for passage in self.passages])
        return json_response(own | {"model": self.body.model, "usage": usage})


class EmbeddingCall(EncodingCall):
    """One embedding request."""

    body: bodies.EmbeddingBody

    def __init__(self, model: Model, fields: Json) -> None:
        self.body = body = bodies.parse(fields, bodies.EmbeddingBody)
        if body.dimensions not in (None, model.width):
            raise bodies.unsupported("dimensions", f"this model's vectors have {model.width}")
        self.passages = [
            Passage(prompts.tokenize(model, text, "input"), body.priority)
            for text in prompts.split_texts(body.input, "input")
        ]
        for passage in self.passages:
            prompts.check_length(model, len(passage.tokens), 0, "input")

    def fields(self, vectors: list[Floats]) -> Json:
        data = [
            {"object": "embedding", "index": index, "embedding": self._encode(vector)}
            for index, vector in enumerate(vectors)
        ]
        return {"object": "list", "data": data}

    def _encode(self, vector: Floats) -> object:
        if self.body.encoding_format == "base64":
            return base64.b64encode(vector.astype("<f4").tobytes()).decode()
        return vector.tolist()


class RerankCall(EncodingCall):
    """One rerank request."""

    body: bodies.RerankBody

    def __init__(self, model: Model, fields: Json) -> None:
        self.body = body = bodies.parse(fields, bodies.RerankBody)
        self._documents = [body.documents] if isinstance(body.documents, str) else body.documents
        self.passages = []
        for index, document in enumerate(self._documents):
            tokens, segments = model.tokenizer.encode_pair(body.query, document)
            prompts.check_length(model, len(tokens), 0, f"documents[{index}]")
            self.passages.append(Passage(tokens, body.priority, segments))

    def fields(self, vectors: list[Floats]) -> Json:
        results = [self._result(index, float(vector[0])) for index, vector in enumerate(vectors)]
        results.sort(key=lambda result: -result["relevance_score"])
        return {"id": f"score-{uuid.uuid4().hex}", "results": results[: self.body.top_n or None]}

    def _result(self, index: int, score: float) -> Json:
        result: Json = {"index": index, "relevance_score": score}
        if self.body.return_documents:
            result["document"] = {"text": self._documents[index]}
        return result
