"""Opens a job file as text, whatever its compression and encoding."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, cast

from crossdock_router import limits
from crossdock_router.jobs.storage.records import Problem

_CHUNK = 1024 * 1024
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or an Excel workbook",
    b"\xd0\xcf\x11\xe0": "an Excel or Word file",
    b"PAR1": "a Parquet file",
    b"%PDF": "a PDF",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\xfd7zXZ": "compressed with xz",
}
# Real UTF-8, a run of high bytes, or a byte that Windows-1252 lacks: all rule that encoding out.
_NOT_WESTERN = re.compile(rb"[\xc2-\xc3][\x80-\xbf]|[\x80-\xff]{4}|\xe2\x80|[\x81\x8d\x8f\x90\x9d]")


class BadFile(Exception):
    """The file cannot be read past this problem."""

    def __init__(self, line: int | None, message: str, code: str = "invalid_file") -> None:
        self.problem = Problem(line, message, code)


def open_text(path: Path, encoding: str) -> IO[str]:
    return io.TextIOWrapper(_open_bytes(path), encoding, newline=None)


def find_encoding(path: Path) -> str:
    """Reads the whole file, so that nothing can fail to decode or decompress later."""
    head = next(_chunks(path), b"")
    for mark, kind in _NOT_TEXT.items():
        if head.startswith(mark):
            raise BadFile(None, f"the file is {kind}; save it as JSON Lines or CSV (gzip is fine)")
    encoding = next((name for mark, name in _MARKS if head.startswith(mark)), "utf-8-sig")
    if encoding == "utf-8-sig" and head[:2].count(0) == 1 and head[:64].count(0) > 1:
        encoding = "utf-16-le" if head[0] else "utf-16-be"
    decoder, line = codecs.getincrementaldecoder(encoding)(), 1
    try:
        for chunk in _chunks(path):
            line += decoder.decode(chunk).count("\n")
        decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        eight_bit = encoding == "utf-8-sig" and not head.startswith(codecs.BOM_UTF8)
        if eight_bit and not any(map(_NOT_WESTERN.search, _chunks(path))):
            return "cp1252"
        line += error.object.count(b"\n", 0, error.start)
        name = encoding.removesuffix("-sig").upper()
        raise BadFile(line, f"the text is not valid {name}; save the file as UTF-8") from None
    return encoding


def _open_bytes(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        compressed = file.read(2) == b"\x1f\x8b"
    return cast(IO[bytes], gzip.open(path)) if compressed else path.open("rb")


def _chunks(path: Path) -> Iterator[bytes]:
    size = 0
    try:
        with _open_bytes(path) as file:
            while chunk := file.read(_CHUNK):
                size += len(chunk)
                if size > limits.FILE_BYTES:
                    limit = limits.FILE_BYTES // limits.MIB
                    raise BadFile(None, f"the file holds more than {limit:,} MiB of text")
                yield chunk
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise BadFile(None, f"the gzip file is damaged or cut short ({error})") from None
