import random

from crossdock_policies.fleet.affinity import PrefixIndex, prefix_hashes, token_blocks

TEXT = random.Random(1).randbytes(200_000)


def test_a_longer_prompt_extends_the_hashes_of_its_prefix():
    short, long = prefix_hashes(TEXT[:5000]), prefix_hashes(TEXT)
    assert short == long[: len(short)]
    assert len(short) < len(long) == 20
    assert token_blocks(short, 512) == token_blocks(long, 512)[:2]


def test_an_early_difference_changes_every_hash():
    assert not set(prefix_hashes(b"x" + TEXT[1:])) & set(prefix_hashes(TEXT))


def test_a_short_prompt_has_no_hashes():
    assert prefix_hashes(b"hello") == ()


def test_the_index_finds_the_longest_match_and_forgets_the_old():
    index = PrefixIndex()
    index.record((-1, -2, -3), "deep")
    index.record((-1, -4), "shallow")
    assert index.find((-1, -2, -3, -5)) == ("deep", 0.75)
    for start in range(0, 300_000, 1000):
        index.record(tuple(range(start, start + 1000)), "other")
    assert index.find((-1, -2, -3)) == (None, 0)
