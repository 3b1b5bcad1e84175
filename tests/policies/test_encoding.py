import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from crossdock_policies.encoding import decode_text


@given(
    st.text(st.characters(codec="utf-8", exclude_characters="\0\ufeff")),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
)
@example("\x1b[0m █▓▒░ ∑∫√≈ {}[]<>", "utf-8")
@example("# coding: cp1252\né", "utf-8")
def test_unicode_is_read_however_odd_it_looks(text, encoding):
    assert decode_text(text.encode(encoding)) == text


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("text", ["é", "Où", "q\n½ ± ¾ €5 ©®™", "q\nÀ É\n"])
def test_a_few_characters_with_no_mark_are_enough(text, encoding):
    assert decode_text(text.encode(encoding)) == text


def test_joined_files_lose_every_mark():
    assert decode_text("a\n".encode("utf-8-sig") * 2) == "a\na\n"
