"""Checks a whole job file, and packs its lines into ranges.

A large file takes seconds of CPU, so the router runs this module as a process of its own.
"""

import contextlib
import os
import random
import re
import signal
import sqlite3
import sys
from array import array
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import IO

import msgspec

from crossdock_router import limits
from crossdock_router.calls.bodies import read_body
from crossdock_router.calls.responses.to_chat import whole_chat_body
from crossdock_router.errors import RouterError
from crossdock_router.jobs.intake.formats import Entry, read_entries
from crossdock_router.jobs.intake.oddities import Oddities
from crossdock_router.jobs.intake.reuse import EarlierResults, Source
from crossdock_router.jobs.intake.text import BadFile, find_encoding
from crossdock_router.jobs.storage.prefixes import LONG_BYTES, families
from crossdock_router.jobs.storage.records import (
    INDEX_ENTRY,
    RANGE_BYTES,
    RANGE_LINES,
    Part,
    Problem,
    Reading,
    Sample,
    escape_separators,
    id_bytes,
)

MAX_PROBLEMS = 100
NAMED_LINES = 50
_BUFFERED_BYTES = 128 * limits.MIB
_LIST_OF_INPUTS = re.compile(rb"\[\s*[^\s\d]")  # A list of token ids is one input.
_WINDOW_LINES = 4096
"""Lines are sorted by their prompts this many at a time, so memory stays flat."""


class Checked(msgspec.Struct):
    """What `ingest` found in a file."""

    parts: list[Part] = []
    id_bytes: int = 0
    input_bytes: int = 0
    max_tokens: int | None = None  # The most that any line may write, if all have a limit.
    sample: Sample | None = None
    problems: list[Problem] = []
    warnings: list[str] = []
    # Set when the fault is this machine's, such as a full disk, and not the file's.
    failure: str = ""


class _OpenPart:
    def __init__(self, part: Part) -> None:
        self.part = part
        self.index = bytearray()
        self.window: list[tuple[bytes, bytes]] = []
        """Lines that are not yet written, each after its prompt if that is long."""


def _no_chat_form(entry: Entry) -> str:
    if entry.route == "responses":
        try:
            read_body(whole_chat_body(entry.data))
        except RouterError as error:
            return str(error)
    return ""


class _Packer:
    def __init__(self, packed: IO[bytes], contexts: Sequence[int]) -> None:
        self._packed, self._contexts = packed, [0, *contexts]
        self.size = self._buffered = self.lines = self.id_bytes = 0
        self.max_tokens: int | None = 0
        self._open: dict[tuple[str, frozenset[str], bool, int, bool], _OpenPart] = {}

    def add(self, entry: Entry, earlier: msgspec.Raw | None) -> None:
        body, model = entry.body, entry.body.model or ""
        prompt = body.prompt_json(entry.route)
        needs = body.needs(entry.route, prompt)
        obstacle = _no_chat_form(entry)
        tokens, limit = body.prompt_tokens(entry.route, prompt), body.output_limit(entry.route)
        longest = body.longest_prompt(entry.route, prompt)
        needed = (tokens if longest is None else longest) + (limit or 0)
        # Lines that need another pool must not hold up those beside them.
        above = 0 if earlier else self._contexts[max(0, bisect_left(self._contexts, needed) - 1)]
        kind = model, needs, bool(obstacle), above, bool(earlier)
        if kind not in self._open:
            if len(self._open) >= limits.JOB_PARTS:
                raise BadFile(
                    entry.line,
                    f"a job may use at most {limits.JOB_PARTS} models or kinds of request",
                )
            part = Part(named_model=model, model=model, route=entry.route, needs=sorted(needs))
            part.first_line, part.no_chat_form, part.above_context = entry.line, obstacle, above
            part.single_inputs, part.is_reused = True, bool(earlier)
            self._open[kind] = _OpenPart(part)
        current = self._open[kind]
        part = current.part
        if above and part.lines < NAMED_LINES:
            part.first_lines.append(entry.line)
        part.lines += 1
        part.prompt_tokens += tokens
        part.longest_prompt = max(part.longest_prompt, tokens)
        part.scoring = part.scoring or body.scoring
        if entry.route == "embeddings" and _LIST_OF_INPUTS.match(prompt):
            part.single_inputs = False
        if part.max_tokens is not None:
            part.max_tokens = None if limit is None else part.max_tokens + limit
        if self.max_tokens is not None:
            most = limit and limit * body.sequences(entry.route, prompt)
            self.max_tokens = None if most is None else max(self.max_tokens, most)
        # In JSON a raw line break can only be white space.
        data = msgspec.Raw(entry.data.replace(b"\n", b" "))
        fields = (self.lines, entry.custom_id, data, *([earlier] if earlier else ()))
        is_sorted = len(prompt) >= LONG_BYTES and not earlier
        current.window.append((prompt if is_sorted else b"", msgspec.json.encode(fields) + b"\n"))
        self.lines += 1
        self.id_bytes += id_bytes(entry.custom_id)
        self._buffered += sum(map(len, current.window[-1]))
        if len(current.window) == _WINDOW_LINES:
            self._write_window(current)
        elif self._buffered > _BUFFERED_BYTES:
            self._write_window(max(self._open.values(), key=lambda part: len(part.window)))

    def finish(self) -> tuple[list[Part], bytes]:
        index = bytearray()
        for current in self._open.values():
            self._write_window(current)
            current.part.first_range = len(index) // INDEX_ENTRY.size
            index += current.index
        return [current.part for current in self._open.values()], bytes(index)

    def _write_window(self, current: _OpenPart) -> None:
        window, current.window, first = current.window, [], current.part.ranges
        self._buffered -= sum(len(prompt) + len(line) for prompt, line in window)
        ordered = sorted(window, key=lambda entry: entry[0])
        shares = any(families([prompt for prompt, _ in ordered]))
        lines: list[bytes] = []
        size = 0
        for _, line in ordered if shares else window:
            lines.append(line)
            size += len(line)
            if len(lines) == RANGE_LINES or size >= RANGE_BYTES:
                self._write_range(current, lines)
                lines, size = [], 0
        if lines:
            self._write_range(current, lines)
        if shares and ordered != window and current.part.ranges > first + 1:
            current.part.reordered[first] = current.part.ranges - first

    def _write_range(self, current: _OpenPart, lines: list[bytes]) -> None:
        size = self._packed.write(b"".join(lines))
        current.index += INDEX_ENTRY.pack(self.size, size)
        current.part.ranges += 1
        self.size += size


class _IdHashes:
    """Hashes of the custom ids. They take 8 bytes a line, where a set would take over 100."""

    def __init__(self) -> None:
        self._buckets = [array("q") for _ in range(256)]

    def add(self, custom_id: str) -> None:
        value = hash(custom_id)
        self._buckets[value & 255].append(value)

    def repeated(self) -> set[int]:
        repeated: set[int] = set()
        for bucket in self._buckets:
            seen: set[int] = set()
            for value in bucket if len(set(bucket)) < len(bucket) else ():
                (repeated if value in seen else seen).add(value)
        return repeated


def _duplicates(entries: Iterator[Entry | Problem], suspects: set[int]) -> Iterator[Problem]:
    first_seen: dict[str, int] = {}
    for entry in entries:
        if isinstance(entry, Entry) and hash(entry.custom_id) in suspects:
            if entry.custom_id in first_seen:
                first = first_seen[entry.custom_id]
                message = f"the custom_id {entry.custom_id[:80]!r} repeats that of line {first}"
                yield Problem(entry.line, message, "duplicate_custom_id")
            first_seen.setdefault(entry.custom_id, entry.line)


def ingest(
    source: Path,
    folder: Path | None,
    reading: Reading,
    contexts: Sequence[int] = (),
    filename: str = "",
    reuse: Source | None = None,
) -> Checked:
    """Writes `input`, `index` and `rows` into the folder. With no folder, only checks.

    `contexts` are the fleet's context lengths, smallest first.
    """
    if reading.sample and not 2 <= reading.sample <= limits.SAMPLE_LINES:
        return Checked(problems=[Problem(None, f"a sample has 2 to {limits.SAMPLE_LINES:,} lines")])
    try:
        with EarlierResults(reuse) if reuse else contextlib.nullcontext() as earlier:
            one_pass = partial(_ingest, source, reading, contexts, filename, earlier)
            whole = one_pass(None if reading.sample else folder, None)
            if not reading.sample or whole.problems or whole.failure:
                return whole
            total = sum(part.lines for part in whole.parts)
            chance = random.Random(reading.seed)
            rows = sorted(chance.sample(range(total), min(total, reading.sample)))
            checked = one_pass(folder, set(rows))
    except sqlite3.OperationalError as error:
        return Checked(failure=str(error))
    checked.sample = Sample(
        total,
        rows,
        prompt_tokens=sum(part.prompt_tokens for part in whole.parts if not part.is_reused),
        max_tokens=whole.max_tokens,
        reused_lines=sum(part.lines for part in whole.parts if part.is_reused),
    )
    return checked


def _ingest(
    source: Path,
    reading: Reading,
    contexts: Sequence[int],
    filename: str,
    earlier: EarlierResults | None,
    folder: Path | None,
    only: set[int] | None,
) -> Checked:
    checked, ids, oddities = Checked(), _IdHashes(), Oddities()
    if earlier:
        earlier.put_back()

    def output(name: str) -> IO[bytes]:
        return (folder / name if folder else Path(os.devnull)).open("wb")

    def report(problem: Problem) -> None:
        if len(checked.problems) >= MAX_PROBLEMS:
            raise BadFile(None, f"stopped after {MAX_PROBLEMS} problems")
        checked.problems.append(problem)

    try:
        encoding = find_encoding(source)
        read = partial(read_entries, source, encoding, reading, filename=filename)
        if encoding == "cp1252":
            checked.warnings.append("The file is not UTF-8; it was read as Windows-1252.")
        with output("input") as packed, output("rows") as rows:
            packer = _Packer(packed, contexts)
            for number, entry in enumerate(read(oddities)):
                if isinstance(entry, Problem):
                    report(entry)
                    continue
                if packer.lines >= limits.FILE_LINES:
                    raise BadFile(entry.line, f"a job may have {limits.FILE_LINES:,} lines")
                named = entry.body.model or ""
                result = earlier.take(entry.route, named, entry.data) if earlier else None
                if only is None or number in only:
                    ids.add(entry.custom_id)
                    packer.add(entry, result)
                    rows.write(entry.row and escape_separators(entry.row) + b"\n")
            checked.parts, index = packer.finish()
        checked.warnings += oddities.warnings()
        checked.max_tokens = packer.max_tokens
        checked.id_bytes, checked.input_bytes = packer.id_bytes, packer.size
        if suspects := ids.repeated():
            for problem in _duplicates(read(Oddities()), suspects):
                report(problem)
        if not (checked.parts or checked.problems):
            raise BadFile(None, "the file has no requests", "empty_file")
        if folder:
            (folder / "index").write_bytes(index)
    except BadFile as bad:
        checked.problems.append(bad.problem)
    except OSError as error:
        checked.failure = error.strerror or str(error)
    checked.problems.sort(key=lambda problem: problem.line or sys.maxsize)
    return checked


if __name__ == "__main__":
    os.setpgid(0, 0)  # so that Ctrl-C lets the router finish this submit
    # The router may be killed before it has asked, or before it has read the answer.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    if order := sys.stdin.buffer.read():
        source, folder, reading, contexts, name, reuse = msgspec.json.decode(
            order, type=tuple[str, str, Reading, list[int], str, Source | None]
        )
        checked = ingest(Path(source), Path(folder), reading, contexts, name, reuse)
        sys.stdout.buffer.write(msgspec.json.encode(checked))
