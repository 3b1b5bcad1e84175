from crossdock_policies.policy.schema import Profile
from crossdock_policies.sim.fit import DecodeSample, fit_profile


def test_recovers_the_profile_that_made_the_measurements():
    def decode(sequences, context):
        return DecodeSample(sequences, context, 0.01 + sequences * 0.002 + context * 3e-6)

    prefills = [(tokens, steps * 0.01 + tokens / 500) for tokens, steps in ((10, 1), (400, 4))]
    assert fit_profile(prefills, decode(1, 50), decode(8, 400), decode(8, 4000), 100) == Profile(
        prefill_tokens_per_second=500, step_ms=10, sequence_ms=2, context_ms=3, prefill_chunk=100
    )
