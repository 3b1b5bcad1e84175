import base64

import numpy as np
import openai
import pytest

from backends.worker.serving import served


@pytest.fixture
async def embedder(load):
    async with served(load("torch", "bert", step_tokens=64)) as serving:
        yield serving


async def test_floats_and_base64_hold_the_same_vectors_in_input_order(embedder):
    ask = {"model": "tiny", "input": ["a longer text, sent first", "b"]}
    floats = await embedder.sdk.embeddings.create(**ask, encoding_format="float")
    alone = await embedder.sdk.embeddings.create(model="tiny", input="b", encoding_format="float")
    async with embedder.http.post("/v1/embeddings", json=ask | {"encoding_format": "base64"}) as it:
        packed = (await it.json())["data"]
    for plain, item in zip(floats.data, packed, strict=True):
        assert np.frombuffer(base64.b64decode(item["embedding"]), "<f4").tolist() == plain.embedding
    assert floats.data[1].embedding == pytest.approx(alone.data[0].embedding, abs=1e-5)
    assert floats.usage.prompt_tokens == 26


async def test_token_ids_embed_as_their_text_does(embedder):
    async with embedder.http.post("/tokenize", json={"prompt": "quay"}) as reply:
        ids = (await reply.json())["tokens"]
    text, one, many = [
        (
            await embedder.sdk.embeddings.create(model="tiny", input=given, encoding_format="float")
        ).data
        for given in ("quay", ids, [[1, 2], ids])
    ]
    assert one == text
    assert many[1].embedding == pytest.approx(text[0].embedding, abs=1e-5)


@pytest.mark.parametrize(
    ("change", "param", "code"),
    [
        ({"input": "x" * 31}, "input", "context_length_exceeded"),
        ({"input": ["a", ""]}, "input", None),
        ({"dimensions": 8}, "dimensions", "unsupported_parameter"),
    ],
)
async def test_what_cannot_be_embedded_is_refused(embedder, change, param, code):
    with pytest.raises(openai.BadRequestError) as refusal:
        await embedder.sdk.embeddings.create(**{"model": "tiny", "input": "a"} | change)
    assert (refusal.value.param, refusal.value.code) == (param, code)
