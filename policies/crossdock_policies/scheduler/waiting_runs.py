"""What a wait for a slot changes for the run that the work belongs to."""

from crossdock_policies import tuning
from crossdock_policies.claim import Claim
from crossdock_policies.fleet.fleet import Fleet
from crossdock_policies.fleet.reach import Reach


def review_run(claim: Claim, reach: Reach, fleet: Fleet, now: float) -> None:
    """Frees a run from an endpoint that cannot serve it, and notes one that waits too long."""
    run, waited = fleet.runs.of(claim), now - claim.arrived_at
    if run and (home := run.home):
        pool = home.group.pool
        usable = home.up and home.group in reach.groups and home.url not in claim.avoid
        patient = waited < tuning.HOME_WAIT_SECONDS or (run.of_lines and not pool.metered)
        if not (usable and patient and pool.batch_allowance()):
            fleet.runs.leave(run)
    elif run and not run.of_lines:
        patience = min(
            claim.expires_at - claim.arrived_at,
            claim.max_wait or fleet.lanes.batch.max_wait,
        )
        run.overdue = waited > patience * tuning.OVERDUE_ABOVE
