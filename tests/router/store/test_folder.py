import asyncio
import os

import pytest

from crossdock_router.store.folder import Folder


@pytest.mark.parametrize("count", [3, 100])
async def test_each_write_of_a_batch_has_its_own_outcome(tmp_path, count):
    folder, large = Folder(tmp_path, 4), os.urandom(300_000)
    await folder.write("taken", b"first", replace=False)
    names = ["taken", "taken/below", *(f"jobs/{n}/results/0-0" for n in range(count))]
    writes = (folder.write(name, large, replace=False) for name in names)
    outcomes = await asyncio.gather(*writes, return_exceptions=True)
    assert list(map(type, outcomes)) == [FileExistsError, NotADirectoryError] + [type(None)] * count
    first, missing, *rest = await asyncio.gather(
        *map(folder.read, ["taken", "missing", *names[2:]]), return_exceptions=True
    )
    assert (first, type(missing), rest) == (b"first", FileNotFoundError, [large] * count)
    assert not list((tmp_path / "staging").iterdir())


async def test_a_write_syncs_its_file_and_every_folder_that_it_changed(tmp_path, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append(os.fstat(descriptor).st_ino))
    await Folder(tmp_path, 4).write("a/b/c", b"data", replace=False)
    file, *folders = ((tmp_path / name).stat().st_ino for name in ("a/b/c", "a/b", "a", "."))
    assert (synced[0], set(synced[1:])) == (file, set(folders))
