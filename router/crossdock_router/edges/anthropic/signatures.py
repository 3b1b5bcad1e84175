"""The signatures of thinking blocks, which callers send back in later turns.

A block whose text is omitted has the thinking in its signature, so the router need keep nothing.
The text is only encoded. It is the caller's own, and was not omitted for secrecy.
"""

import base64

_PREFIX = "crossdock."


def signature_for(hidden_thinking: str) -> str:
    return _PREFIX + base64.b64encode(hidden_thinking.encode()).decode()


def thinking_in(signature: str | None) -> str:
    """Returns nothing for Anthropic's own signatures. Raises ValueError for a damaged one."""
    if not (signature and signature.startswith(_PREFIX)):
        return ""
    return base64.b64decode(signature.removeprefix(_PREFIX), validate=True).decode()
