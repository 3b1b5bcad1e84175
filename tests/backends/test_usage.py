import json

import pytest

from crossdock_backends.answers import judge_answer
from crossdock_backends.streams import StreamJudge
from support.engine import chunk, event

PLAIN = {"prompt_tokens": 7, "completion_tokens": 5}
ALONE = {"choices": [], "usage": PLAIN}
END = chunk(finish="stop")


def ending(index, **more):
    return END | {"choices": [END["choices"][0] | {"index": index}]} | more


@pytest.mark.parametrize(
    ("usage", "tokens"),
    [
        (PLAIN | {"total_tokens": 12}, (7, 5, 0, 0)),
        ({"input_tokens": 7.0, "output_tokens": "5"}, (7, 5, 0, 0)),
        (PLAIN | {"prompt_tokens_details": None, "reasoning_tokens": 3}, (7, 5, 0, 3)),
        (PLAIN | {"prompt_tokens_details": {"cached_tokens": 4}}, (7, 5, 4, 0)),
        (PLAIN | {"prompt_cache_hit_tokens": 4}, (7, 5, 4, 0)),
        (
            PLAIN | {"total_tokens": 32, "completion_tokens_details": {"reasoning_tokens": 20}},
            (7, 25, 0, 20),
        ),
        ({"total_tokens": 7}, (7, 0, 0, 0)),
    ],
)
def test_every_token_of_a_whole_answer_is_counted(usage, tokens):
    assert judge_answer(json.dumps(END | {"usage": usage}).encode(), "chat")[1] == tokens


@pytest.mark.parametrize(
    ("chunks", "n", "tokens"),
    [
        ([END | {"usage": PLAIN}], 1, (7, 5)),
        ([END | {"x_groq": {"usage": PLAIN}}], 1, (7, 5)),
        ([END | {"choices": [END["choices"][0] | {"usage": PLAIN}]}], 1, (7, 5)),
        (
            [chunk("a") | {"usage": PLAIN | {"completion_tokens": 1}}, END | {"usage": PLAIN}],
            1,
            (7, 5),
        ),
        (
            [
                chunk("a") | {"usage": {"prompt_tokens": 7}},
                END | {"usage": {"completion_tokens": 5}},
            ],
            1,
            (7, 5),
        ),
        ([END | {"usage": PLAIN}, {"choices": [], "usage": {"prompt_tokens": 0}}], 1, (7, 5)),
        ([ending(0, usage=PLAIN), ending(1, usage=PLAIN)], 2, (7, 10)),
        ([ending(0, usage=PLAIN), ending(1, usage=PLAIN)], 1, (14, 10)),
        ([ending(0), ending(1, usage=PLAIN)], 2, (7, 5)),
        ([ending(0), ending(1), ALONE], 2, (7, 5)),
        ([ending(0), ALONE, ending(1), ALONE], 2, (7, 10)),
        (
            [
                ending(0, usage=PLAIN),
                ending(1, usage=PLAIN),
                {"choices": [], "usage": PLAIN | {"completion_tokens": 10}},
            ],
            2,
            (7, 10),
        ),
    ],
)
def test_every_token_of_a_stream_is_counted_once(chunks, n, tokens):
    judge = StreamJudge(False, per_prompt=n)
    for each in chunks:
        judge.feed(event(each))
    assert judge.complete
    assert judge.usage[:2] == tokens
