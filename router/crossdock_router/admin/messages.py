"""Protobuf messages as plain values, for `--json` and the dashboard."""

from collections.abc import Mapping
from typing import Any

from google.protobuf.message import Message


def plain(value: Any) -> Any:
    """Unlike protobuf's own JSON, integers stay numbers and an unset field is null."""
    if isinstance(value, Message):
        return {
            field.name: None
            if field.has_presence and not value.HasField(field.name)
            else plain(getattr(value, field.name))
            for field in value.DESCRIPTOR.fields
        }
    if isinstance(value, Mapping):
        return {key: plain(value[key]) for key in sorted(value)}
    if isinstance(value, str | bytes | int | float):
        return value
    return [plain(item) for item in value]
