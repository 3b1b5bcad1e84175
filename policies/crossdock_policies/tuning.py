"""The scheduler's tuning constants, each with its reason.

After a change, run the simulator's scenarios (`python -m benchmarks scenarios`). A heuristic that
neither they nor the live benchmarks notice is not worth keeping.
"""

from typing import NamedTuple

STALL_MARGIN = 3
"""Work on a stalled endpoint stays until it has taken this multiple of its predicted time."""
SLOWEST_PREFILL_RATE = 500
"""Prompt tokens a second that any accelerator exceeds. Slower engines are known by measurement."""
EARLY_MOVE_SHARE = 0.4
"""A stream with no token yet leaves a stalled endpoint after this share of the usual wait."""


class SchedulerTimings(NamedTuple):
    """The durations that the scheduler's driver may choose."""

    short_seconds: float = 2.0
    """Unstreamed work that takes no longer is sent whole: a restart costs less than tracking it."""
    autoscaler_seconds: float = 60.0
    """An autoscaler reads a pool's desired replicas at least this often."""


DEFAULT_TIMINGS = SchedulerTimings()

# Shared by several mechanisms.

P95_DEVIATIONS = 2
"""A prediction adds this many standard deviations where about one case in twenty may exceed it."""
DECAY = 0.98
"""A measurement keeps this weight after each newer one, so about the last 50 count."""
IDLE_SECONDS = 30.0
"""A tenant or a pool that has had no interactive call for this long needs no protection."""
MINORITY_SHARE = 0.25
"""Where two kinds of work compete for slots or KV cache, the weaker one can keep this share."""
GUEST_SHARE = 0.125
"""The share of a batch pool's slots that job lines keep beside spilled calls, or leave to runs."""

# Placement.

MAX_CANDIDATES = 32
"""Endpoints that are scored, and slots that are compared for preemption. This bounds the cost of
placing a request in a fleet of any size."""
QUEUED_TOKENS_PER_CACHED = 4
"""A cached token is worth waiting behind this many prefill tokens, since it saves others' time."""
MIN_PREFIX_MATCH = 0.1
"""A smaller share of a prompt is usually a system prompt, which every endpoint has cached."""
STALE_TTFT_SECONDS = 2.0
"""After this long with no sample, one call goes to a slow own pool to see if it has recovered. A
spill pool, where a wrong guess costs more, waits for `IDLE_SECONDS`."""
CALLS_TO_TRUST = 5
"""A queue wait that is predicted from fewer calls refuses nobody."""

# Backfill.

ALLOWANCE_CUT = 0.75
ALLOWANCE_GROWTH = 1.008
"""A slow and a good call multiply the batch allowance by these. They balance at 3% slow calls."""
LATE_ALLOWANCE_CUT = 0.9
"""The cut for a slow call that began before the last cut could help it."""
FULL_WEIGHT_CALLS_PER_SECOND = 10.0
"""Above this rate each call counts for less, or the allowance would outrun its own effects."""
SHED_ABOVE = 2
"""Batch work at this multiple of its allowance is preempted: its lines are not ending in time."""
HEADROOM_DEVIATIONS = 0.5
"""Slots kept free for chat, in standard deviations of its concurrency. Each preemption that they
prevent saves a prefill."""
SLOW_TTFT = (1.5, 0.02)
SLOW_TPOT = (4, 0.005)
"""With no goal, a call is slow above this multiple of its time without batch work, plus seconds."""
UNLOADED_MARGIN = 1.1
"""A call that would miss its goal even without batch work is no reason to stop batch work."""
STUCK_ABOVE = 0.25
"""A call waits for KV cache once this share of its TTFT goal has passed with no first token."""
LINES_TO_TRUST = 32
"""A job's lines count as short only after this many have been timed."""

# The KV cache and agent runs.

KV_FULL = 0.85
"""A KV cache counts as full at this share. The rest is for running contexts to grow into."""
KV_PER_CALL_PROMPT = 3.0
"""Lines leave this multiple of the running calls' prompts free, for answers and for bursts."""
DELAYED_BY_PREFILL = 0.33
"""The share of the waiting runs that one more prefill delays. A lower share thrashes a busy
engine's KV cache, and a higher share leaves an engine idle while runs wait."""
MAX_RUN_PAUSE_SECONDS = 60.0
"""After this long, another prefill of a run's context costs less than keeping other runs out."""
RUN_OVERDUE_ABOVE = 0.75
"""A run that has waited this share of its queue timeout evicts others, so it is not refused."""
KEEP_SLOT_SECONDS = 1.0
"""Job lines leave a slot free for a run whose pauses are shorter than this."""

# Fairness.

TENANT_HEADROOM_DEVIATIONS = 2.5
"""Slots reserved for other tenants, in standard deviations of their concurrency. About 2% of their
calls then queue."""
FAIR_START_EVERY = 16
"""One of a tenant's starts in this many ignores deadlines, so that none of its work starves."""

# Deadlines. The first five are shares of the time that a job has left.

URGENT_ABOVE = 0.7
"""Going first is free, so a job does it early enough to absorb a wrong estimate."""
PAY_ABOVE = 0.9
"""Metered pools cost money, so they join only when little time is to spare."""
HOPELESS_ABOVE = 1.25
"""A job that cannot be saved must not make others late too."""
WAIT_FOR_REPAIR_BELOW = 0.5
"""While metered pools would need less, a pool that is already paid for may yet come back."""
MEASURE_FIRST_BELOW = 0.05
"""No money is spent on a guess while a job's first lines are being timed."""
SURELY_LATE_ABOVE = 20
"""A job is late even with no measurement, since no engine beats the assumed pace this far."""
ASSUMED_TOKEN_SECONDS = 0.025
"""The time per output token on a pool that has not been measured."""
PLAN_SECONDS = 1.0
"""Jobs report their progress, and are planned again, this often."""
FASTER_BELOW = 0.8
"""A job's last lines move to a pool that needs this share of their time per token, or less."""
READ_AHEAD_SECONDS = 0.25
"""Lines are leased this long before they are needed, so that no slot waits for a store."""
FEED_SECONDS, LINES_PER_FEED = 0.2, 8
"""The router and the simulator lease more lines this often, and whenever so many have ended."""

# Scaling.

SIZE_FOR = 0.95
"""A pool is sized to finish in this share of the time left. Each later endpoint costs a start."""
GROW_ABOVE = 0.99
"""A pool grows again only when it needs this share of the time left, so that it does not flap."""
MAX_OVERSHOOT = 2.0
"""A pool that grows again adds at most this multiple of its shortfall."""
ASSUMED_START_SECONDS = 600.0
"""The time to start a new node and load a large model, until a start has been measured."""
MEASURE_FIRST_STARTS = 1.5
"""With this many start times left once one endpoint is up, it first times some lines alone."""
GIVE_UP_STARTS = 2.0
"""An endpoint that takes this many start times is probably beyond a quota or a scaler's limit."""
STEADY_BATCHES = 16
"""Lines are timed over this many fills of a pool, so that a job's thin end counts for little."""
LINES_REMEMBERED = 4096
"""A job's mean line is that of about this many of its latest lines."""
FORECAST_DAYS = 7
"""Chat is forecast from this many earlier days, so that each has its own day of the week."""
FORECAST_HEADROOM = 1.15
"""An hour's mean concurrency is raised by this, and by its random spread, to give its peak."""

# Spot capacity.

ASSUMED_SPOT = (0.6, 7200.0)
"""A spot pool's availability, and its endpoints' lifetime in seconds, until they are measured."""
SPOT_MEMORY_SECONDS = 86_400.0
"""What was seen of a spot pool counts for about this much further time of asking for it."""
STARTS_PER_RENTAL = 4
"""An endpoint is rented for at least this many start times of work, where deadlines allow."""
SPOT_LUCK = 1.5
"""Paid endpoints are given back if this multiple of the expected spot capacity could do the rest.
A wrong return costs one more start, and a wrong stay costs the whole difference in price."""
SPOT_SHORTFALL_POWER = 4
"""Spot pools that are expected to do N times the work fall short once in 1 + N to this power."""
ASSUMED_SPOT_PRICE = 0.3
"""The spot price as a share of the fallback's, until the fallback has been measured."""
FALLBACK_DEVIATIONS = (1.0, 3.5)
"""The fallback allows for so many standard errors in the work's size: while spot runs, and else."""
FALLBACK_FOR = 0.97
"""Paid capacity starts in time to finish in this share of the time that it then has."""

# Estimates of tokens.

PROMPT_TOKEN_EFFORT = 0.05
"""The slot time of a prompt token, as a share of that of an output token."""
UNKNOWN_PROMPT_SCALE = 1.25
"""True tokens for each estimated one, until an engine has counted. Code and JSON have this many."""
USUAL_OUTPUT_TOKENS = 256
"""The expected length of an answer. Callers often set `max_tokens` far above what they get."""
