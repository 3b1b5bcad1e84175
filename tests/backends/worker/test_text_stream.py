import itertools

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


@given(st.text(LETTERS), st.text(LETTERS, min_size=1, max_size=3))
def test_a_stream_that_keeps_its_stop_holds_back_no_whole_character(text, stop):
    stream, sent = TextStream(decode, [stop], keeps_stop=True), ""
    for count, byte in enumerate(text.encode(), 1):
        if not stream.stopped:
            sent += stream.push(byte)
            assert sent == text.encode()[:count].decode(errors="ignore")
    assert sent + stream.flush() == "".join(text.partition(stop)[:2])


def test_the_stop_that_is_complete_first_counts_also_inside_one_token():
    assert TextStream("".join, ["abc", "b"]).push("abc") == "a"


def joined(pieces):
    return b"".join(pieces).decode(errors="replace").removeprefix(" ")


def all_or_nothing(pieces):
    """As SentencePiece's byte fallback decodes each run of bytes between other tokens."""
    runs = [decode(b"".join(run)) for _, run in itertools.groupby(pieces, bytes.isascii)]
    return "".join("\ufffd" * len(r) if "\ufffd" in r else r for r in runs).removeprefix(" ")


@given(st.text(LETTERS + " ", max_size=12), st.data())
def test_a_stream_goes_on_from_any_token_with_each_character_once(text, data):
    decoder, longest = data.draw(st.sampled_from([(joined, 3), (all_or_nothing, 1)]))
    rest, tokens = text.encode(), [b"x"]
    while rest:
        size = data.draw(st.integers(1, longest))
        tokens, rest = [*tokens, rest[:size]], rest[size:]
    for cut in range(1, len(tokens) + 1):
        before = TextStream(decoder)
        after = TextStream(decoder, follows=tokens[:cut], carries=True)
        pieces = [*map(before.push, tokens[:cut]), *map(after.push, tokens[cut:]), after.flush()]
        assert "".join(pieces) == "x" + text


def test_a_replacement_character_in_a_text_prompt_is_not_written_again():
    assert TextStream(decode, follows=list("a\ufffd".encode())).push(ord("b")) == "b"
