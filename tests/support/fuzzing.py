"""Strategies that damage good input, and cut it as a network would."""

from itertools import pairwise

from hypothesis import strategies as st

_TOKENS = (
    *(bytes([byte]) for byte in b'\r\n\t \0\xff\x0b\x1a",:;\\{}[]-+.=%0'),
    *(b"\r\n", b"\r\n\r\n", b"--", b"\xef\xbb\xbf", b"\\ud800", b"null", b"NaN", b"1e999", b"-1"),
    *(b"9" * 20, b"9" * 5000, b"[" * 2000, "²٣\u2028".encode()),
)


@st.composite
def damaged(draw, good, tokens=()):
    data = bytearray(draw(good))
    insertions = st.sampled_from([b"", *_TOKENS, *tokens]) | st.binary(max_size=3)
    # Hypothesis's own numbers favour the ends, and so the first few bytes.
    random = draw(st.randoms(use_true_random=True))
    for _ in range(draw(st.integers(1, 3))):
        at = random.randint(0, len(data))
        data[at : at + random.choice([0, 0, 0, 1, 1, 2, 8, 10**6])] = draw(insertions)
    return bytes(data)


cuts = st.lists(st.integers(0, 500), max_size=6)


def cut(data, places):
    edges = sorted({0, len(data), *(place % (len(data) + 1) for place in places)})
    return [data[start:end] for start, end in pairwise(edges)]
