from hypothesis import given
from hypothesis import strategies as st

from crossdock_backends.worker.text_stream import TextStream

LETTERS = "abé🙂"


def decode(tokens):
    return bytes(tokens).decode(errors="replace")


@given(st.text(LETTERS), st.text(LETTERS, min_size=1, max_size=3))
def test_pieces_add_up_to_the_text_before_the_stop(text, stop):
    stream = TextStream(decode, [stop])
    pieces = [stream.push(byte) for byte in text.encode() if not stream.stopped]
    assert "".join(pieces) + stream.flush() == text.partition(stop)[0]
    assert stream.stopped == (stop in text)


def test_only_what_may_become_a_stop_is_held_back():
    stream = TextStream(decode, ["ab"])
    assert [stream.push(byte) for byte in b"xaac"] == ["x", "", "a", "ac"]


def test_an_answer_cut_inside_a_character_keeps_its_last_bytes():
    stream = TextStream(decode)
    assert (stream.push(0xC3), stream.flush()) == ("", "\N{REPLACEMENT CHARACTER}")


def test_a_continuation_keeps_the_space_that_a_tokenizer_strips_at_the_start():
    def stripping(tokens):
        return decode(tokens).removeprefix(" ")

    stream = TextStream(stripping, follows=list(b"to"))
    assert "".join(stream.push(byte) for byte in b" be") == " be"
