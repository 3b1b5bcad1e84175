"""What a wait for a slot changes for the run that the work belongs to."""

from crossdock_policies import tuning
from crossdock_policies.claim import Claim
from crossdock_policies.fleet.fleet import Fleet
from crossdock_policies.fleet.reach import Reach


def review_run(claim: Claim, reach: Reach, fleet: Fleet, now: float) -> None:
    """Frees a run from an endpoint that cannot serve it, and notes one that waits too long."""
    run, waited = claim.run_state, now - claim.arrived_at
    if run and (endpoint := run.endpoint):
        pool = endpoint.group.pool
        usable = endpoint.up and endpoint.group in reach.groups and endpoint.url not in claim.avoid
        # No prefill takes this long, so another endpoint would be quicker.
        may_wait = waited < tuning.IDLE_SECONDS or (run.of_lines and not pool.metered)
        if not (usable and may_wait and pool.batch_allowance()):
            fleet.runs.leave(run)
    elif run and not run.of_lines:
        timeout = min(
            claim.expires_at - claim.arrived_at,
            claim.max_wait or fleet.lanes.batch.max_wait,
        )
        run.overdue = waited > timeout * tuning.RUN_OVERDUE_ABOVE
