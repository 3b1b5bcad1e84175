"""Limits on the scheduler's own memory and CPU, whatever callers send."""

MAX_TABLE_ENTRIES = 4096
"""Tables that are keyed by names which callers choose start again when they reach this size."""
MAX_PREFIX_BLOCKS = 100_000
"""Two generations of this many prefix hashes take about 20 MB, and outlast an engine's cache."""
MAX_RUNS_PER_TENANT = 10_000
"""Above this, the run that was used longest ago is forgotten."""
MAX_JOBS_PER_TENANT = 8
"""The jobs of one tenant that are planned singly, hold leased lines, or take slots in one tick.
Its further jobs are bundled with similar ones."""
MAX_JOBS_PLANNED_AT_ONCE = 64
"""With more, a change waits for the next tick, so that a flood of submits costs one plan."""
MAX_READ_AHEAD_LINES = 1024
"""Leased lines that wait for a slot are in memory."""
