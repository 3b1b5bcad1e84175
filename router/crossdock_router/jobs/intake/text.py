"""Opens a job file as text, whatever its compression and encoding."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import IO, cast

from crossdock_policies.encoding import encoding_of
from crossdock_router import limits
from crossdock_router.jobs.storage.records import Problem

_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or an Excel workbook",
    b"\xd0\xcf\x11\xe0": "an Excel or Word file",
    b"PAR1": "a Parquet file",
    b"%PDF": "a PDF",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\xfd7zXZ": "compressed with xz",
}
# A job is paid for, so we refuse what Windows-1252 would garble: UTF-8 or its mark, other scripts.
_GARBLED = re.compile(
    rb"[\xc2\xc3][\x80-\xbf]|\xe2\x80|\A\xef\xbb\xbf|[\x80-\xff]{4}|[\x81\x8d\x8f\x90\x9d]"
)


class BadFile(Exception):
    """A problem past which the file cannot be read."""

    def __init__(self, line: int | None, message: str, code: str = "invalid_file") -> None:
        self.problem = Problem(line, message, code)


def open_text(path: Path, encoding: str) -> IO[str]:
    return io.TextIOWrapper(_open_bytes(path), encoding, newline=None)


def find_encoding(
    path: Path, max_bytes: int = limits.FILE_BYTES, chunk_bytes: int = limits.MIB
) -> str:
    """Returns the encoding. It reads the whole file, so that nothing fails to decode later."""
    read = partial(_chunks, path, max_bytes, chunk_bytes)
    head = next(read(), b"")
    for mark, kind in _NOT_TEXT.items():
        if head.startswith(mark):
            raise BadFile(None, f"the file is {kind}; save it as JSON Lines or CSV (gzip is fine)")
    encoding = _sampled_encoding(read, head[:4])
    if encoding is None or (encoding == "cp1252" and any(map(_GARBLED.search, read()))):
        encoding = "utf_8_sig"  # fails below, at the first bad byte
    decoder, line = codecs.getincrementaldecoder(encoding)(), 1
    try:
        for chunk in read():
            line += decoder.decode(chunk).count("\n")
        decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        line += error.object.count(b"\n", 0, error.start)
        name = encoding.removesuffix("_sig").replace("_", "-").upper()
        raise BadFile(line, f"the text is not valid {name}; save the file as UTF-8") from None
    return encoding


def _sampled_encoding(read: Callable[[], Iterator[bytes]], start: bytes) -> str | None:
    """Guesses the encoding from the file's start and its first chunk that is not ASCII."""
    chunks = read()
    sample = next((chunk for chunk in chunks if not chunk.isascii()), b"")
    sample = sample if sample.startswith(start) else start + sample
    end = 4 if 0 in start else len(sample)  # UTF-16 and UTF-32 show at once
    sample += next(chunks, b"")[:3]
    # One of four cuts in a row falls between two characters. Windows-1252 fits any cut.
    found = (encoding_of(sample[: end + extra]) for extra in range(4))
    return min(found, key=lambda name: (name is None, name == "cp1252"))


def _open_bytes(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        compressed = file.read(2) == b"\x1f\x8b"
    return cast(IO[bytes], gzip.open(path)) if compressed else path.open("rb")


def _chunks(path: Path, max_bytes: int, chunk_bytes: int) -> Iterator[bytes]:
    size = 0
    try:
        with _open_bytes(path) as file:
            while chunk := file.read(chunk_bytes):
                size += len(chunk)
                if size > max_bytes:
                    limit = max_bytes // limits.MIB
                    raise BadFile(None, f"the file holds more than {limit:,} MiB of text")
                yield chunk
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise BadFile(None, f"the gzip file is damaged or cut short ({error})") from None
