"""Outside programs for tests: the one on PATH, or else conda-forge's, fetched once."""

import fcntl
import shutil
from pathlib import Path

_TOOLS = Path(__file__).parents[2] / ".tools"


async def tool(program, package=None):
    if found := shutil.which(program):
        return found
    import rattler

    prefix = _TOOLS / (package or program)
    _TOOLS.mkdir(exist_ok=True)
    with (_TOOLS / f"{prefix.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (prefix / "complete").exists():
            machine = rattler.VirtualPackage.detect()
            records = await rattler.solve(["conda-forge"], [prefix.name], virtual_packages=machine)
            await rattler.install(records, prefix, show_progress=False)
            (prefix / "complete").touch()
    return str(prefix / "bin" / program)
