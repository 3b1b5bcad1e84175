"""Writes out the results of an earlier job that a new job may reuse."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import msgspec

from crossdock_router.errors import RouterError, StoreUnavailable
from crossdock_router.jobs.intake.reuse import Earlier
from crossdock_router.jobs.storage.archive import Archive
from crossdock_router.jobs.storage.results import Results


class _Writer(msgspec.Struct, gc=False):
    pool: str | None = None
    revision: str | None = None


class _Result(msgspec.Struct, gc=False):
    crossdock: _Writer


_decode_result = msgspec.json.Decoder(_Result).decode


@dataclass(eq=False)
class EarlierJobs:
    """The reader of the jobs that submits reuse."""

    _archive: Archive
    _results: Results

    async def write(
        self, job_id: str, path: Path, is_current: Callable[[str, str | None, str | None], bool]
    ) -> None:
        """`is_current` judges a result by its model, its pool and its revision."""
        if (job := await self._archive.read(job_id)) is None:
            raise RouterError("not_found", f"batch_{job_id} has been removed.")
        try:
            with path.open("wb") as file:
                async for paired in self._results.with_lines(job):
                    kept = [
                        Earlier(part.route, part.model, line.body, msgspec.Raw(result.text))
                        for part, line, result in paired
                        if result.ok and is_current(part.model, *_writer_of(result.text))
                    ]
                    await asyncio.to_thread(file.write, msgspec.json.Encoder().encode_lines(kept))
        except OSError as error:
            raise StoreUnavailable(f"The router cannot store the file: {error.strerror}.") from None


def _writer_of(result: bytes) -> tuple[str | None, str | None]:
    ours = _decode_result(result).crossdock
    return ours.pool, ours.revision
