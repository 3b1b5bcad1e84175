import random

import pytest

from crossdock_policies.claim import Claim
from crossdock_policies.fleet.fleet import EndpointStatus, Fleet
from crossdock_policies.scheduler.placement.chain import Chain, passes


@pytest.mark.parametrize("seed", range(20))
def test_the_indexes_choose_as_asking_every_endpoint_would(make_policy, seed):
    rng = random.Random(seed)
    pools = {"gpu": {"max_concurrency": 8}, "more": {"max_concurrency": 3}}
    policy = make_policy(pools=pools, interactive={"pools": ["gpu", "more"]})
    fleet = Fleet(policy)
    for number in range(30):
        models, features = (
            frozenset(rng.sample(names, rng.randint(1, 2))) for names in ("mn", "xy")
        )
        pool, healthy = rng.choice(["gpu", "more", "tpu"]), rng.random() < 0.8
        fleet.update(EndpointStatus(pool, f"http://e{number}", healthy, models, features))
    chain, placed = Chain(policy, fleet), 0
    for _ in range(150):
        work = Claim(
            lane="interactive",
            model=rng.choice("mn"),
            needs=frozenset(rng.sample("xy", rng.randrange(2))),
            pool=rng.choice([None, None, "more"]),
            stream=True,
            prompt_tokens=rng.randrange(5000),
            prefix=(rng.randrange(5),),
            avoid=frozenset({f"http://e{rng.randrange(30)}"}),
        )
        scores = {
            endpoint: chain.score(work, endpoint)
            for endpoint in fleet.endpoints.values()
            if endpoint.running < endpoint.limit and passes(chain.filters, work, endpoint)
        }
        best = chain.best(work, chain.reach(work).groups, chain.unindexed_filters)
        assert scores.get(best) == max(scores.values(), default=None)
        if best:
            placed += 1
            slot = best.occupy(work, 0.0, protected=False, resumable=False)
            if rng.random() < 0.5:
                best.note_first_token(slot, 0.0)
    assert placed > 30
