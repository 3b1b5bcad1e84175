"""What a release's docs showed keeps working. `make promises` records what is new."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from promises import surface
from support.tools import tool

HERE = Path(__file__).parent
PROTOS = HERE.parents[1] / "protos"
RELEASED_PROTOS = HERE / "released" / "protos.binpb"
RECORDING = os.environ.get("RECORD_PROMISES") == "1"


def hold_to(name, statements):
    path, now = HERE / "released" / f"{name}.txt", set(statements)
    promised = set(path.read_text().splitlines())
    assert not sorted(promised - now), "These were released, so they must keep working."
    shown = surface.documented(name, now)
    if RECORDING:
        path.write_text("".join(f"{line}\n" for line in sorted(promised | shown)))
    else:
        assert not sorted(shown - promised), "These are new. To promise them, run: make promises"


@pytest.mark.parametrize("name", ["command_line", "policy_file", "python_api"])
def test_nothing_released_is_gone(name):
    hold_to(name, getattr(surface, name)())


async def test_no_released_route_is_gone(front):
    hold_to("http_routes", surface.http_routes(front.router))


async def buf(*words):
    return subprocess.run([await tool("buf"), *words], capture_output=True, text=True)


async def test_the_protos_have_no_breaking_change(tmp_path):
    checked = await buf("breaking", PROTOS, "--against", RELEASED_PROTOS)
    assert checked.returncode == 0, checked.stdout + checked.stderr
    now = RELEASED_PROTOS if RECORDING else tmp_path / "now.binpb"
    await buf("build", PROTOS, "--exclude-source-info", "-o", now)
    unchanged = await buf("breaking", RELEASED_PROTOS, "--against", now)
    assert unchanged.returncode == 0, "The protos have grown. To promise that, run: make promises"


async def test_a_renumbered_field_would_be_caught(tmp_path):
    copy = shutil.copytree(PROTOS, tmp_path / "protos")
    jobs = copy / "crossdock" / "v1" / "jobs.proto"
    jobs.write_text(jobs.read_text().replace("bytes chunk = 2;", "bytes chunk = 3;"))
    assert "chunk" in (await buf("breaking", copy, "--against", RELEASED_PROTOS)).stdout
