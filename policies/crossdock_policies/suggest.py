"""Help for a mistyped name."""

import difflib
from collections.abc import Iterable

_MAX_LISTED = 20


def suggest(name: str, valid: Iterable[str]) -> str:
    """Finish an error message with the name that was probably meant, or with the valid ones."""
    by_lower_case = {choice.lower(): choice for choice in valid}
    close = difflib.get_close_matches(name[:200].lower(), by_lower_case, n=1, cutoff=0.7)
    if close:
        return f"did you mean {by_lower_case[close[0]]!r}?"
    return f"choose from: {list_names(by_lower_case.values())}"


def list_names(names: Iterable[str]) -> str:
    ordered = sorted(names)
    more = len(ordered) - _MAX_LISTED
    return (", ".join(ordered[:_MAX_LISTED]) or "none") + (f" and {more} more" if more > 0 else "")
