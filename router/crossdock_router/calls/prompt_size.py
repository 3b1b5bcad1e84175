"""Estimates the tokens of a prompt from its JSON, because the router has no tokenizer."""

import json
import re

import msgspec

from crossdock_router import limits

BYTES_PER_TOKEN = 4
TOKEN_IDS = re.compile(rb"\[[\s\[]*\d")
_TOKENS_PER_ATTACHMENT = 1000
_AUDIO_BYTES_PER_TOKEN = 1700  # 16 kHz WAV in base64, at 25 tokens a second
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"', re.DOTALL)
_NOTHING = msgspec.Raw()
_NESTED_LISTS = 3  # a turn's blocks, a tool result's blocks, and those of a search result in it

# By the type of a content part: the field that holds its media.
_MEDIA_FIELDS = {
    "image_url": "image_url",
    "input_image": "image_url",
    "image_embeds": "image_embeds",
    "input_audio": "input_audio",
    "audio_url": "audio_url",
    "audio_embeds": "audio_embeds",
    "video_url": "video_url",
    "file": "file",
    "input_file": "file_data",
}
_MEDIA_HINTS = (b"_url", b"input_", b"_embeds", b'"file"')


class _Item(msgspec.Struct, gc=False):
    content: msgspec.Raw = _NOTHING
    output: msgspec.Raw = _NOTHING


class _Part(msgspec.Struct, gc=False):
    type: str = ""
    image_url: msgspec.Raw = _NOTHING
    image_embeds: msgspec.Raw = _NOTHING
    input_audio: msgspec.Raw = _NOTHING
    audio_url: msgspec.Raw = _NOTHING
    audio_embeds: msgspec.Raw = _NOTHING
    video_url: msgspec.Raw = _NOTHING
    file: msgspec.Raw = _NOTHING
    file_data: msgspec.Raw = _NOTHING


_decode_items = msgspec.json.Decoder(list[_Item]).decode
_decode_entries = msgspec.json.Decoder(list[_Item | str]).decode
_decode_parts = msgspec.json.Decoder(list[_Part | str]).decode


def estimate_tokens(prompt: bytes) -> int:
    if TOKEN_IDS.match(prompt):
        return prompt.count(b",") + 1
    if not (media := _media_in(prompt)):
        return len(prompt) // BYTES_PER_TOKEN
    text_bytes = len(prompt) - sum(len(data) for _, data in media)
    return text_bytes // BYTES_PER_TOKEN + _tokens_of(media)


def text_and_media_tokens(prompt: bytes) -> tuple[str, int]:
    """Returns the prompt's text, for an engine to count, and an estimate for its media."""
    media, pieces, start = _media_in(prompt), [], 0
    for _, data in media:
        if (at := prompt.find(data, start)) >= 0:
            pieces.append(prompt[start:at])
            start = at + len(data)
    strings = _STRING.findall(b"".join([*pieces, prompt[start:]]))
    return " ".join(decode_strings(strings)), _tokens_of(media)


def count_parts(items: msgspec.Raw) -> int:
    """Counts a conversation's content parts, with those inside tool results."""
    count, entries = 0, _decode_entries(items)
    for _ in range(_NESTED_LISTS):
        inner = (raw for e in entries if isinstance(e, _Item) for raw in (e.content, e.output))
        entries = [e for raw in inner if _is_list(raw) for e in _decode_entries(raw)]
        if (count := count + len(entries)) > limits.CONVERSATION_PARTS:
            break
    return count


def decode_strings(strings: list[bytes]) -> list[str]:
    # Unlike msgspec, the standard library takes the lone surrogates that engines also take.
    decoded = json.loads(b"[%b]" % b",".join(strings), strict=False)
    return [text.encode(errors="replace").decode() for text in decoded]


def _media_in(prompt: bytes) -> list[tuple[str, msgspec.Raw]]:
    """Finds media by the prompt's structure, so that no text can pass for media."""
    if not any(map(prompt.__contains__, _MEDIA_HINTS)):
        return []
    try:
        lists = [raw for item in _decode_items(prompt) for raw in (item.content, item.output)]
        return [
            (field, getattr(part, field))
            for raw in lists
            if _is_list(raw)
            for part in _decode_parts(raw)
            if isinstance(part, _Part) and (field := _MEDIA_FIELDS.get(part.type))
        ]
    except (ValueError, RecursionError):
        return []  # it is not a conversation, so all of it is text


def _tokens_of(media: list[tuple[str, msgspec.Raw]]) -> int:
    return sum(
        max(_TOKENS_PER_ATTACHMENT, len(data) // _AUDIO_BYTES_PER_TOKEN if "audio" in field else 0)
        for field, data in media
    )


def _is_list(raw: msgspec.Raw) -> bool:
    return bytes(memoryview(raw)[:1]) == b"["
