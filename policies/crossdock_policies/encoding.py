"""Text from the bytes that editors, Windows and spreadsheets save."""

import math

from charset_normalizer import from_bytes

_USUAL = ["utf_8", "utf_16", "utf_32", "cp1252"]
# Nearly any bytes are valid UTF-16, so with no mark it needs the zero of an ASCII first character.
_BY_FIRST_ZERO = {0: ["utf_16_be", "utf_32"], 1: ["utf_16_le"]}


def encoding_of(data: bytes) -> str | None:
    """The codec that reads all of `data`, and drops its byte-order mark."""
    allowed = _BY_FIRST_ZERO.get(data.find(0, 0, 2), _USUAL)
    # Scoring one byte leaves validity to decide. Prompts full of symbols would score as noise.
    match = from_bytes(data, steps=1, chunk_size=1, threshold=math.inf, cp_isolation=allowed).best()
    return None if match is None else match.encoding.replace("utf_8", "utf_8_sig")


def decode_text(data: bytes) -> str:
    """Also drops the marks inside joined files. Raises UnicodeDecodeError if it is not text."""
    return data.decode(encoding_of(data) or "utf_8").replace("\ufeff", "")
