"""Reads YAML into plain data that remembers where each key and value stood.

Every scalar stays text, so `off`, `no` and `1.10` mean what the schema says and not what YAML 1.1
guesses. The tree is built from parser events, which lets limits apply before memory is spent.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import yaml

MAX_DEPTH = 32
MAX_VALUES = 200_000
"""Counted with every alias expanded."""

Path = tuple[str | int, ...]
Position = tuple[int, int]

_NULLS = ("", "~", "null", "Null", "NULL")
_CURLY_QUOTES = ("\u2018", "\u2019", "\u201c", "\u201d")
_QUOTE_IT = "put a whole condition in single quotes, as in when: '\"job\" in labels'"


class UnreadableError(Exception):
    """The text is not YAML that can be read. `position` says where."""

    def __init__(self, position: Position, message: str) -> None:
        super().__init__(message)
        self.position = position


@dataclass(slots=True)
class Node:
    """A YAML value, with its line and column."""

    value: "str | list[Node] | dict[str, Node] | None"
    position: Position
    size: int = 1
    depth: int = 1
    key_positions: dict[str, Position] = field(default_factory=dict)

    def plain(self) -> Any:
        if isinstance(self.value, dict):
            return {key: node.plain() for key, node in self.value.items()}
        if isinstance(self.value, list):
            return [node.plain() for node in self.value]
        return self.value

    def locate(self, path: Path, *, key: bool = False) -> Position:
        """Returns the position of `path`, or of its nearest parent.

        A section's is that of its key.
        """
        node, position = self, self.position
        for step in path:
            if isinstance(node.value, dict) and isinstance(step, str) and step in node.value:
                node, position = node.value[step], node.key_positions[step]
            elif isinstance(node.value, list) and isinstance(step, int) and step < len(node.value):
                node = node.value[step]
                position = node.position
            else:
                break
        return node.position if isinstance(node.value, str) and not key else position


class Document:
    """One YAML document. Raises UnreadableError when there is no tree to check."""

    def __init__(self, text: str) -> None:
        self.errors: list[tuple[Position, str]] = []
        """The mistakes that leave a tree to check."""
        self._anchors: dict[str, Node] = {}
        self._values = 0
        self._lines = text.split("\n")
        try:
            loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
            self._events: Iterator[Any] = iter(yaml.parse(text, Loader=loader))
            roots = [
                self._node(next(self._events), 1)
                for event in self._events
                if isinstance(event, yaml.DocumentStartEvent)
            ]
        except yaml.MarkedYAMLError as error:
            raise self._syntax_error(error) from None
        except yaml.YAMLError as error:
            raise UnreadableError((1, 1), f"not valid YAML: {error}".split("\n")[0]) from None
        roots = [root for root in roots if root.value is not None]
        if not roots:
            raise UnreadableError((1, 1), "the file is empty; it needs version, pools and lanes")
        if len(roots) > 1:
            raise UnreadableError(roots[1].position, "a second YAML document; remove the `---`")
        self.root = roots[0]

    def _node(self, event: Any, depth: int) -> Node:
        position = (event.start_mark.line + 1, event.start_mark.column + 1)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise UnreadableError(position, f"no anchor &{event.anchor} ends before this alias")
            node = self._anchors[event.anchor]
            self._count(node.size, depth + node.depth - 1, position)
            return node
        if event.tag is not None and not event.tag.startswith("tag:yaml.org,2002:"):
            raise UnreadableError(position, f"YAML reads a leading `!` as a tag; {_QUOTE_IT}")
        values_before = self._values
        self._count(1, depth, position)
        if isinstance(event, yaml.ScalarEvent):
            # YAML takes curly quotes as part of the value, which is never what was meant.
            if event.value.startswith(_CURLY_QUOTES):
                self.errors.append((position, "curly quotes; use straight ones"))
            node = Node(
                None if event.value in _NULLS and not event.style else event.value, position
            )
        else:
            children = []
            while not isinstance(inner := next(self._events), yaml.CollectionEndEvent):
                children.append(self._node(inner, depth + 1))
            is_list = isinstance(event, yaml.SequenceStartEvent)
            node = Node(children, position) if is_list else self._mapping(children, position)
            node.size = self._values - values_before
            node.depth = 1 + max((child.depth for child in children), default=0)
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _count(self, values: int, depth: int, position: Position) -> None:
        self._values += values
        if self._values > MAX_VALUES:
            raise UnreadableError(position, f"over {MAX_VALUES:,} values once aliases are expanded")
        if depth > MAX_DEPTH:
            raise UnreadableError(position, f"nested more than {MAX_DEPTH} levels deep")

    def _mapping(self, children: list[Node], position: Position) -> Node:
        entries: dict[str, Node] = {}
        positions: dict[str, Position] = {}
        merged: list[Node] = []
        for key, value in zip(children[::2], children[1::2], strict=True):
            if not isinstance(key.value, str):
                raise UnreadableError(key.position, "a key must be a plain name")
            name = key.value.strip()
            if name == "<<":
                merged += value.value if isinstance(value.value, list) else [value]
            elif name in entries:
                message = f"duplicate key {name!r}; it is also on line {positions[name][0]}"
                self.errors.append((key.position, message))
            else:
                entries[name], positions[name] = value, key.position
        for source in merged:
            if not isinstance(source.value, dict):
                raise UnreadableError(source.position, "`<<` can merge only a mapping")
            for name, value in source.value.items():
                entries.setdefault(name, value)
                positions.setdefault(name, source.key_positions[name])
        return Node(entries, position, key_positions=positions)

    def _syntax_error(self, error: yaml.MarkedYAMLError) -> UnreadableError:
        mark = error.problem_mark or error.context_mark
        row, column = (mark.line, mark.column) if mark else (0, 0)
        line = self._lines[row] if row < len(self._lines) else ""
        message = f"not valid YAML: {error.problem}"
        if "\t" in line[: column + 1]:
            message = "YAML is indented with spaces, and this line has a tab"
        elif "when:" in line:
            message += f"; {_QUOTE_IT}"
        elif error.context and error.context_mark:
            message += f" ({error.context} that starts on line {error.context_mark.line + 1})"
        return UnreadableError((row + 1, column + 1), message)
