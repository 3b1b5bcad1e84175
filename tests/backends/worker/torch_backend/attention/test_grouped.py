from crossdock_backends.worker.runner import Chunk
from crossdock_backends.worker.torch_backend.attention.grouped import group_chunks


def test_short_sequences_are_not_padded_to_a_long_one():
    chunks = [Chunk([0], start, [], 1) for start in (20, 4000, 30, 40)]
    groups = group_chunks(chunks, pages_per_call=24)
    assert [[chunk.start for chunk in group] for group in groups] == [[4000], [40, 30, 20]]
