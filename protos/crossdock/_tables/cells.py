"""A spreadsheet cell's value, as its own type and number format give it. Nothing is rounded."""

import functools
import operator
import re
from datetime import datetime, time, timedelta
from decimal import Decimal
from typing import Any, NamedTuple

# A number format's pieces: quoted or escaped text, a bracket, spacing or fill, or one character.
_TOKEN = re.compile(r'"[^"]*"|\\.|\[[^\]]*\]|[_*].|.')
_CONDITION = re.compile(r"\[(<=|>=|<|>|=)(-?\d+(?:\.\d+)?)\]")
_COMPARE = {
    "<=": operator.le,
    ">=": operator.ge,
    "<": operator.lt,
    ">": operator.gt,
    "=": operator.eq,
}
_DIGITS = ("0", "#", "?")


class _Section(NamedTuple):
    """The part of a number format between two semicolons."""

    condition: re.Match[str] | None
    whole: list[str]
    """The tokens before the decimal point."""
    decimals: int
    percent_scale: int
    """100 for a percentage, 1 for a per cent sign that is only text, and else 0."""
    is_padded: bool


def value_of(value: Any, number_format: str) -> Any:
    """A plain value where that says all, and else text such as `15%` or `01234`."""
    if isinstance(value, datetime):
        has_time = value.time() != time() or {"h", "H", "s", "S"} & {*_TOKEN.findall(number_format)}
        return value if has_time else value.date()
    if isinstance(value, timedelta):
        hours, rest = divmod(abs(value), timedelta(hours=1))
        return f"{'-' * (value.days < 0)}{hours:02}:{str(rest).partition(':')[2]}"
    if isinstance(value, int | float | Decimal) and not isinstance(value, bool):
        return _number(Decimal(str(value)), number_format)
    return None if value == "" else value


def _number(number: Decimal, number_format: str) -> int | float | str:
    if not number.is_finite() or abs(number) >= 10**21:
        return float(number)
    sections = _sections(number_format)
    section = next((each for each in sections if _applies(each, number)), sections[0])
    if not (section.percent_scale or section.is_padded):
        return int(number) if number == int(number) else float(number)
    shown = abs(number) * (section.percent_scale or 1)
    whole, _, fraction = f"{shown.normalize():f}".partition(".")
    fraction = fraction.ljust(section.decimals, "0")
    if section.is_padded:
        whole = _padded(whole, section.whole)
    text = f"{whole}.{fraction}" if fraction else whole
    return "-" * (number < 0) + text + "%" * bool(section.percent_scale)


def _applies(section: _Section, number: Decimal) -> bool:
    found = section.condition
    return found is None or bool(_COMPARE[found[1]](number, Decimal(found[2])))


@functools.lru_cache(256)
def _sections(number_format: str) -> list[_Section]:
    parts: list[list[str]] = [[]]
    for token in _TOKEN.findall(number_format):
        if token == ";":
            parts.append([])
        else:
            parts[-1].append(token)
    return list(map(_section, parts))


def _section(tokens: list[str]) -> _Section:
    point = tokens.index(".") if "." in tokens else len(tokens)
    digits = [token for token in tokens[:point] if token in _DIGITS]
    is_scientific_or_fraction = not {"E", "e", "/"}.isdisjoint(tokens)
    return _Section(
        condition=next(filter(None, map(_CONDITION.fullmatch, tokens)), None),
        whole=[token for token in tokens[:point] if token[0] not in "[_*,%"],
        decimals=tokens[point:].count("0"),
        percent_scale=100 if "%" in tokens else int(any(t.strip('\\" ') == "%" for t in tokens)),
        is_padded="0" in digits[:-1] and not is_scientific_or_fraction,
    )


def _padded(digits: str, tokens: list[str]) -> str:
    """The digits in a pattern such as `00000-0000`. The first place takes any that are left."""
    first = next(at for at, token in enumerate(tokens) if token in _DIGITS)
    text = ""
    for at, token in reversed(list(enumerate(tokens))):
        if token in _DIGITS:
            taken = digits if at == first else digits[-1:]
            text, digits = (taken or "0" * (token == "0")) + text, digits.removesuffix(taken)
        else:
            text = token.removeprefix("\\").strip('"') + text
    return text
