import math

import pytest

from crossdock_policies.policy.schema import Pool, Profile
from crossdock_policies.sim.engine import BatchingEngine, Sequence, engine_for
from crossdock_policies.sim.traces import TraceCall

PROFILE = Profile(prefill_tokens_per_second=1000, step_ms=10, sequence_ms=5, prefill_chunk=100)


def run(engine, *sequences):
    """Each sequence's first-token and end times."""
    times = {sequence: [] for sequence in sequences}
    for sequence in sequences:
        engine.submit(sequence, 0.0)
    while (now := engine.next_event) < math.inf:
        for group in engine.advance(now):
            for sequence in group:
                times[sequence].append(round(now, 6))
    return list(times.values())


def sequence(prompt, output, urgent=False, prefix=()):
    return Sequence(TraceCall(0, prompt, output, prefix), urgent)


def test_a_lone_call_takes_what_can_be_worked_out_on_paper():
    # Two steps read 200 tokens; ten more decode at 15 ms.
    assert run(BatchingEngine(PROFILE, True), sequence(200, 11)) == [[0.22, 0.37]]


def test_a_prompt_that_is_being_read_slows_the_others_decoding():
    first, _ = run(BatchingEngine(PROFILE, True), sequence(100, 3), sequence(200, 1))
    assert first == [0.11, 0.34]


@pytest.mark.parametrize(("priority", "first_token"), [(True, 0.22), (False, 0.33)])
def test_priority_jumps_the_queue_but_not_the_running_step(priority, first_token):
    calls = sequence(100, 1), sequence(100, 1), sequence(100, 1, urgent=True)
    assert run(BatchingEngine(PROFILE, priority), *calls)[2][0] == first_token


@pytest.mark.parametrize(
    ("settings", "first_token"),
    [
        ({"engine": "crossdock"}, 0.22),
        ({"engine": "vllm"}, 0.33),
        ({"engine": "vllm", "priority": "low_first"}, 0.22),
    ],
)
def test_priority_is_simulated_only_where_the_router_would_send_it(settings, first_token):
    engine = engine_for(Pool(accelerator="gpu", endpoints=[], profile=PROFILE, **settings))
    calls = sequence(100, 1), sequence(100, 1), sequence(100, 1, urgent=True)
    assert run(engine, *calls)[2][0] == first_token


def test_a_cached_prefix_is_not_read_again():
    engine = BatchingEngine(PROFILE, True)
    run(engine, sequence(1024, 1, prefix=(1, 2)), sequence(1024, 1, prefix=(1, 3)))
    assert engine.cached_tokens == 512


def test_a_sequence_waits_for_memory():
    engine = BatchingEngine(PROFILE.model_copy(update={"cache_tokens": 150}), True)
    first, second = run(engine, sequence(50, 50), sequence(50, 50))
    assert second[0] > first[1]


def test_an_aborted_sequence_stops_costing_time():
    engine, doomed = BatchingEngine(PROFILE, True), sequence(100, 1000)
    engine.submit(doomed, 0.0)
    engine.advance(engine.next_event)
    engine.abort(doomed, 0.2)
    assert engine.advance(engine.next_event) == ([], [])
    assert engine.next_event == math.inf


@pytest.mark.parametrize(("waiting_prompt", "cached"), [(100, 1024), (1500, 0)])
def test_a_preempted_prompt_stays_cached_only_if_nothing_needs_its_room(waiting_prompt, cached):
    engine = BatchingEngine(PROFILE.model_copy(update={"cache_tokens": 2048}), True)
    line = sequence(1000, 100)
    engine.submit(line, 0.0)
    engine.submit(sequence(waiting_prompt, 100), 0.0)
    while engine.next_event < 2:
        engine.advance(engine.next_event)
    engine.abort(line, 2.0)
    rest = TraceCall(0, 1100, 1, (1, 2))
    engine.remember(rest)
    engine.submit(Sequence(rest, False), 2.0)
    while engine.next_event < math.inf:
        engine.advance(engine.next_event)
    assert engine.cached_tokens == cached


@pytest.mark.parametrize(("accelerator", "first_token"), [("cpu", 0.24), ("gpu", 0.255)])
def test_an_arrival_misses_the_step_that_an_accelerator_has_queued(accelerator, first_token):
    engine = engine_for(Pool(accelerator=accelerator, endpoints=[], profile=PROFILE))
    engine.submit(sequence(100, 50), 0.0)
    engine.advance(engine.next_event)
    engine.submit(sequence(100, 1), 0.115)
    while not engine.advance(now := engine.next_event)[0]:
        pass
    assert now == pytest.approx(first_token)
