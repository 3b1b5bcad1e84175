import json

import pytest

from crossdock_policies.claim import Abort, Claim, Refuse, Start
from crossdock_policies.deadlines.demand import JobDemand, JobPart
from crossdock_policies.fleet.fleet import EndpointStatus
from crossdock_policies.policy.load import load_policy
from crossdock_policies.scheduler.scheduler import Scheduler

CHAT = frozenset({"chat"})


def build_policy(*, interactive=None, batch=None, pools=None, **sections):
    """A GPU pool for chat and a TPU pool for batch work, two slots each, with these changes."""
    settings = {"gpu": {}, "tpu": {}} | (pools or {})
    data = {
        "version": 1,
        "pools": {
            name: {"accelerator": name, "endpoints": [f"http://{name}"], "max_concurrency": 2}
            | pool
            for name, pool in settings.items()
            if pool is not None
        },
        "lanes": {
            "interactive": {"pools": ["gpu"]} | (interactive or {}),
            "batch": {"pools": ["tpu"]} | (batch or {}),
        },
    }
    return load_policy(json.dumps(data | sections), "test")


class Driver:
    """Carries out a scheduler's actions on paper, and checks that each makes sense."""

    def __init__(self, policy):
        self.policy = policy
        self.now = 1_800_000_000.0
        self.scheduler = Scheduler(policy, self.now)
        self.running, self.refused, self.aborted = {}, {}, []
        for name, pool in policy.pools.items():
            for url in pool.endpoints:
                self.endpoint(name, url)

    def send(self, event, *arguments, **keywords):
        actions = getattr(self.scheduler, event)(*arguments, now=self.now, **keywords)
        for action in actions or ():
            if isinstance(action, Abort):
                del self.running[action.claim]
                self.aborted.append(action.claim)
                continue
            assert action.claim not in self.running
            if isinstance(action, Start):
                self.running[action.claim] = action
            else:
                assert isinstance(action, Refuse)
                assert action.claim.job is None
                self.refused[action.claim] = action
        return actions

    def endpoint(self, pool, url=None, *, healthy=True, models=("m",), features=CHAT, **more):
        models = None if models is None else frozenset(models)
        status = EndpointStatus(pool, url or f"http://{pool}", healthy, models, features, **more)
        return self.send("endpoint_changed", status)

    def call(self, lane="interactive", model="m", **fields):
        work = Claim(lane=lane, model=model, **fields)
        self.send("arrived", work)
        return work

    def lines(self, count, job="job", **fields):
        return [self.call("batch", job=job, **fields) for _ in range(count)]

    def demand(self, name="job", lines=100, due_in=86_400, model="m", **fields):
        part = JobPart(model, fields.pop("needs", frozenset()), lines, lines, 10, 10)
        fields = {"tenant": "", "eval": False, "pool": None, "paused": False} | fields
        return JobDemand(id=name, deadline=self.now + due_in, parts=(part,), **fields)

    def job(self, *arguments, **fields):
        self.send("job_changed", self.demand(*arguments, **fields))

    def finish(self, work, prompt_tokens=10, completion_tokens=10):
        self.running.pop(work, None)
        return self.send(
            "finished", work, prompt_tokens=prompt_tokens, completion_tokens=completion_tokens
        )

    def wait(self, seconds):
        self.now += seconds
        return self.send("tick")

    def measure(self, lane="interactive", seconds=1.0, first_token=0.1, times=10, **fields):
        """Run lone calls, so that the scheduler learns a pool's speed."""
        for _ in range(times):
            work = self.call(lane, stream=True, **fields)
            self.now += first_token
            self.send("first_token", work)
            self.now += seconds - first_token
            self.finish(work)

    def pool_of(self, work):
        return self.running[work].endpoint.pool if work in self.running else None

    def url_of(self, work):
        return self.running[work].endpoint.url

    def ask(self, query, *arguments):
        return getattr(self.scheduler, query)(*arguments, self.now)


@pytest.fixture(scope="session")
def make_policy():
    return build_policy


@pytest.fixture(scope="session")
def drive():
    return lambda **changes: Driver(build_policy(**changes))


@pytest.fixture(scope="session")
def tenants():
    return lambda **settings: {
        name: {"key_env": f"{name.upper()}_KEY"} | extra for name, extra in settings.items()
    }
