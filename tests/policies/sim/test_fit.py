import math
import random

import pytest

from crossdock_policies.policy.schema import Profile
from crossdock_policies.sim.engine import BatchingEngine, Sequence
from crossdock_policies.sim.fit import DecodeSample, FitError, Served, fit_profile, fit_traffic
from crossdock_policies.sim.traces import TraceCall


def test_recovers_the_profile_that_made_the_measurements():
    def decode(sequences, context):
        return DecodeSample(sequences, context, 0.01 + sequences * 0.002 + context * 3e-6)

    prefills = [(tokens, steps * 0.01 + tokens / 500) for tokens, steps in ((10, 1), (400, 4))]
    assert fit_profile(prefills, decode(1, 50), decode(8, 400), decode(8, 4000), 100) == Profile(
        prefill_tokens_per_second=500, step_ms=10, sequence_ms=2, context_ms=3, prefill_chunk=100
    )


def traffic(profile, endpoint, gap):
    rng, engine = random.Random(endpoint), BatchingEngine(profile, False)
    at, firsts, served = 1.8e9, {}, []
    for last in [False] * 300 + [True]:
        at = math.inf if last else at + rng.expovariate(1 / gap)
        while (now := engine.next_event) < at:
            started, ended = engine.advance(now)
            firsts |= dict.fromkeys(started, now)
            for each in ended:
                lengths = each.call.prompt_tokens, each.call.output_tokens
                served.append(Served(endpoint, each.call.at, firsts[each], now, *lengths))
        if not last:
            call = TraceCall(at, rng.randint(100, 2000), rng.randint(50, 300))
            engine.submit(Sequence(call, True), at)
    return served


def test_recovers_a_profile_from_the_traffic_that_it_served():
    real = Profile(prefill_tokens_per_second=10_000, step_ms=12, sequence_ms=0.8)
    fitted = fit_traffic(traffic(real, "a", 0.5) + traffic(real, "b", 2), 2048)
    assert fitted.model_dump() == pytest.approx(real.model_dump(), rel=0.1)


def test_traffic_that_never_overlaps_says_nothing_of_batching():
    lone = [Served("a", 10 * n, 10 * n + 1, 10 * n + 2, 100 * n, 20) for n in range(30)]
    with pytest.raises(FitError, match="varied too little"):
        fit_traffic(lone, 2048)
