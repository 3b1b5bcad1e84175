import pytest

from crossdock_backends.answers import split_prompt_ids


@pytest.mark.parametrize("ids", [b"1,22,333", b"1, 22", b""])
def test_a_prompts_ids_are_taken_out_of_a_chunk(ids):
    chunk = b'{"choices":[{"prompt_token_ids": %b,"token_ids":[4]}]}'
    assert split_prompt_ids(chunk % (b"[%b]" % ids)) == (chunk % b"null", ids)


@pytest.mark.parametrize(
    "chunk",
    [
        b'{"prompt_token_ids":null,"choices":[1]}',
        b'{"prompt_token_ids":[[1],[2]]}',
        b'{"prompt_token_ids":[1,2',
        rb'{"content":"\"prompt_token_ids\": [1]"}',
    ],
)
def test_a_chunk_with_no_plain_list_of_ids_is_left_whole(chunk):
    assert split_prompt_ids(chunk) == (chunk, None)
