import json

import pytest

from crossdock.v1.inference_pb2 import TokenLogprob
from crossdock_router.admin.parity import compare
from support.engine import answers


def speaks(*tokens):
    """Each token is a list of candidates with log-probabilities, the chosen one first."""
    content = [
        {"token": top[0][0], "logprob": top[0][1]}
        | {"top_logprobs": [{"token": token, "logprob": logprob} for token, logprob in top]}
        for top in tokens
    ]
    choice = {
        "message": {"content": "x"},
        "finish_reason": "stop",
        "logprobs": {"content": content},
    }
    return answers(200, {"choices": [choice]})


@pytest.mark.parametrize(
    ("other", "code", "agreement", "drift"),
    [
        ([[("a", -0.52)], [("b", -0.70), ("c", -0.71)]], 0, 1.0, 0.02),
        ([[("a", -0.90)], [("b", -0.70)]], 1, 1.0, 0.4),
        ([[("a", -0.50)], [("c", -0.70), ("b", -0.71)]], 0, 1.0, 0.0),
        ([[("a", -0.50)], [("c", -0.10), ("b", -3.00)]], 1, 0.5, 0.0),
    ],
    ids=["close", "drifting", "a near tie", "a real difference"],
)
async def test_parity_gates_on_drift_and_agreement(
    front, engine, tpu, other, code, agreement, drift
):
    engine.script = speaks([("a", -0.5)], [("b", -0.70), ("c", -0.71)])
    tpu.script = speaks(*other)
    done = await front.cli("parity", "gpu", "tpu", "--model", "parrot", "--json")
    found = json.loads(done.out)
    assert (done.code, found["token_agreement"]) == (code, agreement)
    assert found["max_drift"] == pytest.approx(drift)
    assert len(engine.seen) == len(tpu.seen) == found["prompts"]


@pytest.mark.parametrize(
    ("other", "differs"),
    [(["a", " é", ""], False), (["a", "", " é"], False), (["a", " è", ""], True)],
)
def test_engines_may_spell_a_split_character_and_the_end_differently(other, differs):
    ours = ["a", r"bytes:\x20\xc3", r"bytes:\xa9", "<|end|>"]
    sides = ([TokenLogprob(token=token, logprob=-1) for token in side] for side in (ours, other))
    assert compare(*sides).divergence == ((" é", " è") if differs else None)


async def test_a_pool_that_ignores_logprobs_cannot_pass(front, tpu):
    async def ignores_logprobs(request, body):
        return await tpu.answer(request, body | {"logprobs": None})

    tpu.script = ignores_logprobs
    done = await front.cli("parity", "gpu", "tpu")
    assert done.code == 1 and "no log-probabilities" in done.err
