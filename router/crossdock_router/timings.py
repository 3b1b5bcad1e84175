"""The router's intervals and timeouts. `Settings` carries them, so that a test can shorten one."""

from dataclasses import dataclass

from crossdock_policies.tuning import DEFAULT_TIMINGS, SchedulerTimings


@dataclass(frozen=True)
class Timings:
    """Intervals and timeouts, in seconds."""

    health_interval: float = 1.0
    """The time between two checks of an endpoint's health route."""
    health_timeout: float = 3.0
    """How long an endpoint may take to answer its health route."""
    inventory_interval: float = 2.5
    """The time between two readings of an endpoint's models and gauges."""
    probe_request_timeout: float = 10.0
    """How long an engine may take to answer the one-token probe request."""
    probe_after_silence: float = 1.0
    """An endpoint that holds work and gives no output for this long gets a probe request."""
    probe_overdue: float = 1.0
    """If that probe takes longer than this, new work is diverted."""
    max_ejection: float = 5.0
    """The longest backoff between two probe requests to an ejected endpoint."""
    first_probe_timeout: float = 0.7
    """How long a policy edit waits for its new endpoints, so that no call finds them unknown."""
    dns_interval: float = 3.0
    stalled_stream: float = 5.0
    """Silence for this long beyond the predicted prefill is a problem, and moves running work."""
    slow_client: float = 60.0
    """A caller that neither sends nor reads for this long is disconnected."""
    idle_client: float = 75.0
    """An idle connection lasts longer than a load balancer's usual 60, so that closes it first."""
    line_backoff: float = 0.25
    """The wait before a job line's second retry. It doubles with each further failure."""
    blob_first_byte: float = 4.0
    """How long the blob store may take to begin its answer to a read."""
    lease: float = 12.0
    """How long a lease on job lines lasts. Its holder renews it four times as often."""
    slow_store: float = 3.0
    """A job whose input or results take longer to read or write leases no more lines meanwhile."""
    save_partials: float = 10.0
    """The time between two saves of a range's partial answers."""
    job_end_wait: float = 3.0
    """How long a reader of results waits for a job that is ending."""
    webhook_problem: float = 60.0
    """A webhook that has failed for this long is a problem."""
    scheduler: SchedulerTimings = DEFAULT_TIMINGS
