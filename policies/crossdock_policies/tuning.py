"""The scheduler's tuning constants, each with its reason.

After a change, run `benchmarks/sim_scenarios.py`. A heuristic that neither those scenarios nor the
tests notice is not worth keeping.
"""

# Placement.

MOST_SCORED = 32
"""Of a group's least loaded endpoints, so that placing costs the same in a fleet of any size."""
UNREAD_WEIGHT = 0.25
"""Prompts that are still being read delay a first token more than a few running answers do."""
UNREAD_HALF_SCORE_TOKENS = 2048
"""The prompt tokens that an engine usually reads in one step."""
TRUST_WEIGHT = 4.0
"""More than the other built-in scorers together: failing fast looks like low load."""
QUEUED_TOKENS_PER_CACHED = 4
"""A cached token is worth waiting behind this many, since it also saves everyone's time."""
LEAST_MATCHED = 0.1
"""A smaller share of a prompt is usually a system prompt, which every endpoint has cached."""
OWN_STALE_SECONDS = 2.0
"""After this long with no sample, a call goes to a slow own pool to see if it has recovered."""
SPILL_STALE_SECONDS = 30.0
"""The same for a spill pool, where a wrong guess costs more."""

# Admission.

LONGEST_RETRY_SECONDS = 120.0
"""The OpenAI SDK ignores a longer Retry-After."""
CALLS_TO_TRUST = 5
"""A wait that is predicted from fewer calls refuses nobody."""
WAIT_DEVIATIONS = 2
"""Slots come free at random, and the goal is a 95th percentile."""

# Backfill.

CUT = 0.75
GROWTH = 1.008
"""What a slow and a good call do to the allowance. They balance at about 3% slow calls."""
LATE_CUT = 0.9
"""For a slow call that began before the last cut could help it."""
SMALLEST_ALLOWANCE = 0.001
"""Growth multiplies, so it could never leave zero."""
FULL_WEIGHT_CALLS_PER_SECOND = 10.0
"""Above this rate each call counts for less, or the allowance would outrun its own effects."""
QUIET_SECONDS = 30.0
QUIET_DOUBLING_SECONDS = 10.0
"""With no chat to protect, the slots go back, slowly enough that a lull loses little."""
SHED_ABOVE = 2
"""Batch work at this multiple of its allowance is preempted: its lines are not ending in time."""
LEAST_BESIDE_SPILL = 0.125
"""Spilled calls are guests in a batch pool, so they cannot stop its jobs."""
HEADROOM_DEVIATIONS = 0.5
"""Slots stay free for chat's ebb and flow. Even resumed, each preemption reads a prompt again."""
UNPREEMPTIBLE_IN_SHARED_POOL = 0.75
UNPREEMPTIBLE_IN_BACKFILL_POOL = 0.25
"""Chat cannot take these slots back, so some must stay out of their reach."""
SLOTS_PER_PROTECTED_LINE = 16
"""A line that is longer than the gaps in chat would otherwise never end."""
MOST_VICTIMS = 64
"""The newest batch work that is compared, so that preempting costs the same in any fleet."""
SLOW_FIRST_TOKEN = (1.5, 0.02)
SLOW_TOKEN = (4, 0.005)
"""With no goal, a call is slow above this multiple of a quiet engine's time, plus these seconds."""
QUIET_MARGIN = 1.1
"""A call that would miss the goal on a quiet engine is no reason to stop batch work."""
STUCK_ABOVE = 0.25
STUCK_READS = 2.0
"""A call is stuck after this part of its goal, and this many times a quiet engine's reading."""
CROWDED_ABOVE = 0.5
"""Of a cache, by a rough count. Below it, a late first token has a cause that this cannot cure."""

SHORT_SECONDS = 2.0
"""Unstreamed work that takes no longer is sent whole. Restarting it costs less than tracking it."""
LINES_TO_TRUST = 32
"""A job's lines count as short only after this many have been timed."""

# Runs.

ADMIT_RUNS_BELOW = 0.85
"""Of the cache. The rest is for the admitted runs' contexts to grow into."""
CACHE_FOR_LINES = 0.25
"""Runs cannot take this part of a cache from lines, so no job starves."""
CACHE_FOR_CALLS = 3.0
"""Times the prompts of the interactive calls on an endpoint, for their answers and their bursts."""
QUIET_PAUSES = 3.0
"""A run that is quiet for this many usual pauses has probably ended."""
QUIET_READS = 1.0
"""While runs wait and no new one is being read, a place is kept only as long as reading a context
takes. In agent_runs.py half of that starts to thrash the cache, and twice idles the engine."""
LONGEST_QUIET_SECONDS = 60.0
"""By then, reading the context again costs less than keeping others out."""
OVERDUE_ABOVE = 0.75
"""Of a run's patience. It then takes a place by force, before its call would be refused."""
HOME_WAIT_SECONDS = 30.0
"""Longer than any prompt takes to read, so another endpoint would be quicker."""
KEEP_SLOT_SECONDS = 1.0
KEPT_FOR_RUNS = 0.125
"""Lines leave a slot for a run that pauses less than that, up to this part of the slots."""

# Fairness.

RECENT_CALLER_SECONDS = 30
"""For this long after a tenant's last call, one that floods the pool leaves room for its next."""
ROOM_DEVIATIONS = 2.5
"""Of the number of the others' calls, so that about one in fifty finds no slot."""
MOST_ROOM = 0.25
"""Of a pool. Slots that are kept free serve only backfill."""
CREDIT_STARTS = 4
"""Someone who was idle goes first this many times, and cannot save up for a flood."""
FAIR_START_EVERY = 16
"""One of a tenant's starts in this many ignores deadlines, so that none of its work starves."""

# Deadlines. The first five are parts of the time that a job has left.

URGENT_ABOVE = 0.7
"""Going first is free, so it starts early enough to absorb a wrong estimate."""
PAY_ABOVE = 0.9
"""Metered pools cost money, so they wait until little is to spare."""
HOPELESS_ABOVE = 1.25
"""A job that cannot be saved must not make others late too."""
WAIT_FOR_REPAIR_BELOW = 0.5
"""While metered pools would need less, a pool that is paid for may yet come back."""
MEASURE_FIRST_BELOW = 0.05
"""No money is spent on a guess while the first lines are being timed."""
SURELY_LATE_ABOVE = 20
"""Even with no measurement: no engine is this many times faster than the assumed pace."""
ASSUMED_TOKEN_SECONDS = 0.025
"""The pace of one slot on a pool that has not been measured."""
REPORT_SECONDS = 2.0
"""How old a job's count of lines can be."""
PLAN_SECONDS = 1.0
"""A plan that is made this often soon corrects a wrong estimate."""
SPARE_SMOOTHING = 0.05
"""A plan counts on the backfill of about the last 20 s, which evens out bursts of chat."""
FASTER_BELOW = 0.8
"""Last lines move for this part of their time per token, which repays reading them again."""
READ_AHEAD_SECONDS = 0.1
"""About the time that leasing takes, so that no slot waits for it."""
BUNDLE_READ_AHEAD_SECONDS = 0.5
"""Small jobs take longer, since each has its own blobs to read."""

# Scaling.

FOLLOWED_SECONDS = 300.0
"""An autoscaler that has not read a pool's figure for this long is taken to be gone."""
SIZE_FOR = 0.95
"""Of the time in which its endpoints can work. Each one more costs a whole start."""
GROW_ABOVE = 0.99
"""A pool grows again only here, so that it does not flap."""
MOST_OVERSHOOT = 2.0
"""Times the shortfall, when a pool grows again."""
START_MARGIN = 1.03
"""For an autoscaler's polling, which a measured start includes and a stated one seldom does."""
ASSUMED_START_SECONDS = 600.0
ASSUMED_START_BELOW = 2 / 3
"""Until a start is measured: a new node and a large model, or this part of a shorter deadline."""
MEASURE_FIRST_STARTS = 1.5
"""With this many starts' time left once one endpoint is up, it first times some lines alone."""
GIVE_UP_STARTS = 2.0
LEAST_PATIENCE = 60.0
"""An endpoint that is this late is probably beyond a quota or the autoscaler's limit."""
LONGEST_START_SECONDS = 3600.0
"""One that took longer waited for something else, and says nothing about the next."""
STARTS_KEPT = 5
"""Their median follows a new image within three starts, and ignores one odd node."""
STEADY_BATCHES = 16
"""Lines are timed over this many fills of a pool, so that a job's thin end counts for little."""
SLOW_LINE_DEVIATIONS = 2
"""A job ends with the slowest line of its last batch."""

# Estimates.

KEEP = 0.98
"""What is left of a measurement after each newer one, so about the last 50 count."""
FLAT_VARIANCE = 400.0
"""It keeps a trend flat until prompts have differed by tens of tokens."""
PROMPT_TOKEN_EFFORT = 0.05
"""The slot time of a prompt token beside that of an output token, until a job shows its own."""
UNKNOWN_PROMPT_SCALE = 1.25
"""True tokens for each estimated one, until an engine has counted. Code and JSON have this many."""
PROMPT_ERRORS = 2.0
"""Mean errors added to an estimate: about one prompt in twenty is then longer than thought."""
SHORTEST_PROMPT_LEARNED = 100
"""Below this many tokens, a count says more about the chat template than about the text."""
USUAL_OUTPUT_TOKENS = 256
"""Callers often set `max_tokens` far above what they get."""

# Bounds on memory and CPU.

MOST_KINDS = 4096
MOST_MODELS_MEASURED = 1024
"""Callers choose these names, so both tables start again when they are full."""
BLOCKS_PER_GENERATION = 100_000
"""Two generations of prefix hashes take about 20 MB, and outlast an engine's cache."""
MOST_JOBS_PLANNED_AT_ONCE = 64
"""With more, a change waits for the next tick, so that a flood of submits costs one plan."""
MOST_JOBS_APART = 8
"""For each tenant. Its further jobs are bundled with those that are alike."""
BUNDLE_DUE_WITHIN = 1 / 8
"""Of the time left. All count as due with the first, so the plan errs early by at most this."""
BUNDLE_SIZE_WITHIN = 8
"""A bundle's jobs run in turn, so none may wait behind one this many times its size."""
MOST_FLOWS_TAKING_SLOTS = 8
"""Each looks at all running lines on every tick. It is for each tenant, first due first."""
MOST_RUNS_PER_TENANT = 10_000
"""Callers choose these names too. The run that was used longest ago is forgotten."""
MOST_READ_AHEAD = 1024
MOST_OPEN_PARTS = 8
"""Leased lines are in memory. The second is for each tenant and kind of work."""
