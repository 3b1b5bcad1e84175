"""Counts the programs that XLA runs, as its own profiler sees them."""

import tempfile
from pathlib import Path

import jax


def compiled_calls(work) -> int:
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            work()
        profile = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    events = (event for plane in profile.planes for line in plane.lines for event in line.events)
    return sum(event.name.endswith("Executable::ExecutePrepare") for event in events)
