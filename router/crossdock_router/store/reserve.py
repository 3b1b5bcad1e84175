"""Disk space that is held back for policy edits, so that a key can be revoked on a full disk."""

import contextlib
import os
from pathlib import Path

_RESERVE_BYTES = 2 * 1024 * 1024
_OVERHEAD_BYTES = 16 * 1024
"""What a new file may need besides its content: a last block and its directory entries."""


class Reserve:
    """A file that shrinks to make room for another."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def fill(self) -> None:
        """Takes back as much of the space as the disk has free."""
        with contextlib.suppress(OSError), self._path.open("ab") as file:
            # Zeros would take no space on a file system that compresses.
            file.write(os.urandom(max(0, _RESERVE_BYTES - file.tell())))

    def release(self, size: int) -> bool:
        """Frees the space for a file of `size` bytes. Returns False if nothing is left."""
        held = self._path.stat().st_size if self._path.exists() else 0
        if held:
            os.truncate(self._path, max(0, held - size - _OVERHEAD_BYTES))
        return held > 0
