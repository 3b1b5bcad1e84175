"""Makes an engine's error message safe for the record of calls, which holds no prompt and no key.

Engines quote what they reject, escaped and shortened in many ways, so the message is compared with
the request word by word. A word that also occurs in the request is cut, unless it is one of the
common words of error messages. Three words in a row that occur in the request are always cut.
"""

import re
from collections.abc import Iterator

import msgspec

from crossdock_backends.failures import EngineError, EngineFailure
from crossdock_router.calls.request import Request
from crossdock_router.fleet.failures import cause_of

_CUT = "[…]"
_MAX_CHARS = 400
_MAX_SEARCHED_BYTES = 256 * 1024
"""Searching a larger request would delay other calls, so it is assumed to hold every rare word."""
_PHRASE_WORDS = 3
_ABOUT_THE_KEY = (401, 403, 407)
_ESCAPED_SPACE = re.compile(r"\\+[nrtbf]")
_ESCAPED_LETTER = re.compile(r"\\+[uUx][0-9a-fA-F]+|%[0-9A-F]{2}|&#\w+;")
_WORD = re.compile(r"(?:[A-Za-z0-9]|[^\x00-\x7f])+")
_ENCODED = re.compile(r"(?=.*[0-9]).{16}")
_CUTS_IN_A_ROW = re.compile(r"\0(?:[\W_]*\0)*")
_COMMON_WORDS = """
    a after all allowed an and are argument array as assistant at available bad be been before
    between body busy but by cache call can cannot capacity characters chat choice completion
    completions connection content context could cuda decode decoder device do does empty enabled
    engine error exceed exceeded exceeds exist expected failed field for format found from full
    function got gpu greater has have however id if image in index input integer internal into
    invalid is it json large least length less limit list loading long longer many max maximum
    memory message messages min minimum missing model more most must need no none not number object
    of on one only or out output overloaded parameter parse please processing prompt queue range
    rate reached reduce request requested requests required response retry role s schema server
    service set should size string support supported system t temperature template text than that
    the this time timed timeout to token tokens too tool tools total try type unable unavailable
    unexpected unknown unsupported up use user valid validation value was when which while with you
    your
"""
_COMMON = frozenset(_COMMON_WORDS.split())


def safe_message(failure: EngineFailure, request: Request, key: str | None) -> str:
    """Describes a failure, with what the engine said that quotes neither `request` nor `key`."""
    if not isinstance(failure, EngineError) or failure.status in _ABOUT_THE_KEY:
        return cause_of(failure)
    message = _ESCAPED_SPACE.sub(" ", str(failure)[:_MAX_CHARS].replace("\0", " "))
    # An escape hides which letter it is, so it becomes a letter that is always cut.
    message = " ".join(_ESCAPED_LETTER.sub("\ufffd", message).split())
    words, texts = list(_WORD.finditer(message)), _texts_of(request)
    is_searched = texts is not None
    private = " ".join([*(texts or ()), *request.headers.values(), key or ""]).lower()

    def is_private(word: re.Match[str]) -> bool:
        text = word[0].lower()
        if text in _COMMON or (len(text) == 1 and text.isascii()):
            return False
        if not text.isascii() or _ENCODED.match(text) or text in private:
            return True
        is_a_count = text.isdigit() and message.startswith(" token", word.end())
        return not (is_searched or is_a_count)

    cut = {word for word in words if is_private(word)}
    for first in range(len(words) - _PHRASE_WORDS + 1):
        phrase = words[first : first + _PHRASE_WORDS]
        if message[phrase[0].start() : phrase[-1].end()].lower() in private:
            cut.update(phrase)
    starts = {word.start() for word in cut}
    marked = _WORD.sub(lambda word: "\0" if word.start() in starts else word[0], message)
    return f"status {failure.status}: {_CUTS_IN_A_ROW.sub(_CUT, marked)}"


def _texts_of(request: Request) -> list[str] | None:
    """Returns what the caller wrote, or None if the request is too large or too deep to search."""
    if len(request.body) > _MAX_SEARCHED_BYTES:
        return None
    try:
        fields = msgspec.json.decode(request.body)
        fields.pop("model", None)  # the record shows the model anyway
        return [text for value in fields.values() for text in _texts_in(value, 0)]
    except (ValueError, RecursionError):
        return None


def _texts_in(value: object, depth: int) -> Iterator[str]:
    """Top-level numbers and field names are the API's. Deeper ones are token ids or schemas."""
    if isinstance(value, dict):
        yield from value
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _texts_in(item, depth + 1)
    elif isinstance(value, str) or depth:
        yield str(value)
