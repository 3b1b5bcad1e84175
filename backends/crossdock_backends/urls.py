"""URLs as they may be printed."""

import re

_URL_IN_TEXT = re.compile(r"[a-z][a-z0-9+]*://\S+", re.IGNORECASE)


def printable(url: str) -> str:
    """The URL without its login and query. Where they are ambiguous, it leaves out more."""
    scheme, mark, rest = url.partition("://") if "://" in url else ("", "", url)
    login, _, place = rest.rpartition("@")
    if "?" in login:  # the @ may be in a password before the host, or in one after it
        return f"{scheme}{mark}..."
    return scheme + mark + re.split("[?#]", place)[0]


def with_printable_urls(text: str) -> str:
    return _URL_IN_TEXT.sub(lambda url: printable(url[0]), text)
