"""Rows of embeddings go to the engine together, and each gets an answer as if it had gone alone."""

from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from crossdock_backends.usage import Tokens
from crossdock_router.calls.bodies import edit_body, read_body
from crossdock_router.jobs.storage.records import Job, Line

_MAX_ROWS = 32
"""Text Embeddings Inference takes no more by default."""
_MAX_BYTES = 32 * 1024


class _Answer(msgspec.Struct):
    data: list[dict[str, msgspec.Raw]]
    model: Any = None


def groups_of(job: Job, part: int, lines: Sequence[Line]) -> Iterator[list[Line]]:
    """Yields the lines of each request. Only embedding rows with the same options are grouped."""
    assert job.plan is not None
    reading = job.submission.reading
    plain = reading.prompt_field or reading.template
    if not plain or job.plan.parts[part].route != "embeddings":
        yield from ([line] for line in lines)
        return
    group: list[Line] = []
    size = 0
    for line in lines:
        if group and (len(group) == _MAX_ROWS or size + len(line.body) > _MAX_BYTES):
            yield group
            group, size = [], 0
        group.append(line)
        size += len(line.body)
    if group:
        yield group


def joined(group: Sequence[Line]) -> Line:
    first = group[0]
    if len(group) == 1:
        return first
    texts = [read_body(bytes(line.body)).input for line in group]
    return Line(first.number, "", msgspec.Raw(edit_body(bytes(first.body), {"input": texts})))


def split(
    group: Sequence[Line], answer: bytes, tokens: int
) -> list[tuple[bytes, tuple[float, Tokens]]]:
    """Returns each line's answer and share. The group's tokens are divided by text length."""
    whole = msgspec.json.decode(answer, type=_Answer)
    items = sorted(whole.data, key=lambda item: int(bytes(item.get("index", b"0"))))
    sizes = [len(read_body(bytes(line.body)).input) for line in group]
    found, bytes_left, tokens_left = [], sum(sizes), tokens
    for item, size in zip(items, sizes, strict=True):
        own = round(tokens_left * size / bytes_left)
        bytes_left, tokens_left = bytes_left - size, tokens_left - own
        usage = {"prompt_tokens": own, "total_tokens": own}
        alone = {
            "object": "list",
            "data": [{**item, "index": 0}],
            "model": whole.model,
            "usage": usage,
        }
        found.append((msgspec.json.encode(alone), (size / sum(sizes), Tokens(own))))
    return found
