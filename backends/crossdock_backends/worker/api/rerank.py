"""`/v1/rerank`, in vLLM's shape."""

import uuid
from typing import TYPE_CHECKING

from aiohttp import web

from crossdock_backends.worker.api import bodies, prompts
from crossdock_backends.worker.api.generation import Json, json_response
from crossdock_backends.worker.embedder import Passage
from crossdock_backends.worker.engine import Engine
from crossdock_backends.worker.runner import Floats

if TYPE_CHECKING:
    from crossdock_backends.worker.loading import Model


class RerankCall:
    """One rerank request, and the shape of its answer."""

    def __init__(self, model: "Model", fields: Json) -> None:
        self._body = body = bodies.parse(fields, bodies.RerankBody)
        self._documents = [body.documents] if isinstance(body.documents, str) else body.documents
        self._passages = []
        for index, document in enumerate(self._documents):
            tokens, segments = model.tokenizer.encode_pair(body.query, document)
            prompts.check_length(model, len(tokens), 0, f"documents[{index}]")
            self._passages.append(Passage(tokens, body.priority, segments))

    async def answer(self, engine: Engine[Passage, Floats]) -> web.Response:
        with engine.submit(self._passages) as results:
            found = {passage: float(score[0]) async for passage, score in results}
        scores = [found[passage] for passage in self._passages]
        best = sorted(range(len(scores)), key=lambda index: -scores[index])
        tokens = sum(len(passage.tokens) for passage in self._passages)
        return json_response(
            {
                "id": f"score-{uuid.uuid4().hex}",
                "model": self._body.model,
                "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
                "results": [self._result(i, scores[i]) for i in best[: self._body.top_n or None]],
            }
        )

    def _result(self, index: int, score: float) -> Json:
        result: Json = {"index": index, "relevance_score": score}
        if self._body.return_documents:
            result["document"] = {"text": self._documents[index]}
        return result
