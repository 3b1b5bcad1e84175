import json

import pytest

from crossdock_backends.failures import EngineError
from crossdock_router.calls.engine_message import safe_message
from crossdock_router.calls.hints import Hints
from crossdock_router.calls.request import Sender, parse_request
from support.stack import chat

KEY = "sk-live-Zq81mmTr4"
TOO_LONG = "This model's maximum context length is 4096 tokens. However, you requested 5000 tokens."
PROMPT = "Ada's PIN is 7341.\nShe lives in Zürich, 東京, and has diabetes. Do not try this."


def shown(message, body, status=400):
    sender = Sender("", {"cookie": "session=oatmeal"}, Hints(), {}, False, str)
    request = parse_request("id", "chat", json.dumps(body).encode(), sender)
    return safe_message(EngineError(message, status), request, KEY)


@pytest.mark.parametrize(
    "message",
    [TOO_LONG, "CUDA out of memory. Tried to allocate 2.00 GiB", "max_tokens must be 1, got 99"],
)
def test_a_message_that_quotes_nothing_is_whole(message):
    body = chat("What is the length of this model, and you?", max_tokens=99)
    assert shown(message, body) == f"status 400: {message}"


@pytest.mark.parametrize("padding", ["", "filler " * 50_000], ids=["searched", "too large"])
@pytest.mark.parametrize(
    "quote",
    [str, repr, ascii, json.dumps, str.upper, lambda text: f"{text[:16]}...{text[-22:]}"],
    ids=["plain", "repr", "ascii", "json", "upper", "shortened"],
)
def test_a_quoted_prompt_is_cut_however_it_is_written(quote, padding):
    message = shown(f"Invalid input: {quote(PROMPT)}", chat(PROMPT + padding)).lower()
    assert message.startswith("status 400: invalid input: ")
    for private in ("ada", "pin", "73", "lives", "rich", "東", "6771", "betes"):
        assert private not in message


def test_a_phrase_of_common_words_is_cut_too():
    assert shown("Bad: do not try this", chat(PROMPT)) == "status 400: Bad: […]"


def test_token_ids_headers_and_the_pools_key_are_cut():
    message = f"Invalid [9906, 1917] for oatmeal with {KEY} or sk-live-Zq***Tr4"
    expected = "status 429: Invalid [[…]] for […] with […] or […]"
    assert shown(message, {"model": "m", "prompt": [9906, 1917]}, 429) == expected


def test_a_large_request_still_learns_its_token_counts():
    assert "maximum context length is 4096 tokens" in shown(TOO_LONG, chat("word " * 100_000))


@pytest.mark.parametrize("status", [401, 403, 407])
def test_a_message_about_the_key_is_never_kept(status):
    assert "whatever" not in shown("whatever it says", chat("hi"), status)
