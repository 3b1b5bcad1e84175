"""Programs that conda-forge lacks: the one on PATH, or else Debian's, unpacked into .tools."""

import shutil
import subprocess
import tempfile
from pathlib import Path

_TOOLS = Path(__file__).parents[2] / ".tools"


def debian_tool(program, package):
    unpacked = _TOOLS / f"debian-{package}"
    path = unpacked / "usr" / "bin" / program
    if found := shutil.which(program):
        return found
    if not path.exists():
        assert shutil.which("apt-get"), f"This test needs {program} on PATH."
        _TOOLS.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory() as folder:
            subprocess.run(["apt-get", "download", package], cwd=folder, check=True)
            subprocess.run(
                ["dpkg-deb", "-x", next(Path(folder).glob("*.deb")), unpacked], check=True
            )
    return str(path)
