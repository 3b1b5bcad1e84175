import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from crossdock_backends.failures import EngineFailure
from crossdock_backends.sse import EventSplitter, parse_event
from crossdock_backends.streams import StreamJudge
from support.engine import chunk, event


def judged(data, cuts=()):
    judge, passed = StreamJudge(wants_usage=False), b""
    points = [0, *sorted(min(cut, len(data)) for cut in cuts), len(data)]
    for start, end in itertools.pairwise(points):
        passed += judge.feed(data[start:end])
    return judge, (passed + judge.end()).split(b"\n\n")[:-1]


@given(
    st.lists(st.text()),
    st.sampled_from([b"\n", b"\r\n", b"\r"]),
    st.sampled_from([b"", b": ping\n\n", b"\n", b"id: 7\n"]),
    st.lists(st.integers(0, 1500)),
)
def test_any_text_survives_any_cuts_and_line_ends(texts, line_end, noise, cuts):
    chunks = [*map(chunk, texts), chunk(finish="stop")]
    raw = [b"data: %b\n\n" % json.dumps(c, ensure_ascii=False).encode() for c in chunks]
    usage = event({"choices": [], "usage": {"prompt_tokens": 3, "completion_tokens": 4}})
    stream = b"".join(noise + piece for piece in [*raw, usage, b"data: [DONE]\n\n"])
    judge, passed = judged(stream.replace(b"\n", line_end), cuts)
    assert [json.loads(parse_event(piece)[1]) for piece in passed] == chunks
    assert (judge.complete, judge.failure, judge.usage[:2]) == (True, None, (3, 4))


@given(st.lists(st.one_of(st.binary(), st.sampled_from([b"data: ", b"\n\n", b"{", b"error:"]))))
def test_noise_never_crashes_and_never_counts_as_an_answer(pieces):
    assert not judged(b"".join(pieces))[0].complete


@given(st.lists(st.text(st.sampled_from('a"\\\n,:}]u0 ')), max_size=6))
def test_a_chunk_that_resembles_the_last_is_judged_as_it_would_be_alone(texts):
    ordinary = event(chunk("@"))
    endings = ['"},"finish_reason":"abort","x":{"y":"', '"}}],"error":"no","z":[{"y":{"y":"']
    for text in [*texts, *endings, *(json.dumps(text)[1:-1] for text in texts)]:
        suspect = ordinary.replace(b"@", text.encode())
        primed, fresh = StreamJudge(False), StreamJudge(False)
        primed.feed(ordinary)
        fresh.feed(event(chunk("@") | {"id": "another"}))
        assert primed.feed(suspect) == fresh.feed(suspect)
        assert (primed.chunks, str(primed.failure)) == (fresh.chunks, str(fresh.failure))


def test_every_choice_must_finish():
    second = {"choices": [{"index": 1, "delta": {}, "finish_reason": None}]}
    assert not judged(event(second) + event(chunk(finish="stop")))[0].complete
    assert judged(event(chunk(finish="stop")) + event(chunk("")))[0].complete


def test_text_that_looks_like_a_control_event_is_only_text():
    judge, passed = judged(event(chunk('data: [DONE]\n\n"error": {"finish_reason": "stop"}')))
    assert (len(passed), judge.complete, judge.failure) == (1, False, None)


def test_an_endless_event_is_refused():
    splitter = EventSplitter(max_event_bytes=100)
    with pytest.raises(EngineFailure, match="larger than"):
        for _ in range(20):
            splitter.feed(b"x" * 10)
