import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from backends.worker.driving import (
    OtherParity,
    PaperDecoder,
    answer_of,
    greedy,
    paper_answer,
    paper_next,
    run_all,
)
from crossdock_backends.worker.engine import Load
from crossdock_backends.worker.errors import RequestError
from crossdock_backends.worker.generator import Generator
from crossdock_backends.worker.sampling import Sampler, Sampling

ARRIVAL = st.fixed_dictionaries(
    {
        "family": st.integers(0, 2),  # Prompts of one family share a prefix.
        "length": st.integers(1, 60),
        "max_tokens": st.integers(0, 20),
        "priority": st.sampled_from([-1, 0, 100]),
        "scored": st.booleans(),
        "abandoned": st.sampled_from([False, False, False, True]),
        "interruptions": st.lists(st.booleans(), max_size=8),
    }
)


@settings(max_examples=200)
@given(
    st.lists(ARRIVAL, max_size=10),
    st.integers(1, 4),
    st.integers(4, 40),
    st.integers(5, 12),
    st.booleans(),
)
def test_no_schedule_changes_an_answer_or_leaks_a_page(
    arrivals, max_batch, step_tokens, pages, ahead
):
    generator = Generator(PaperDecoder(max_batch, step_tokens, pages, ahead))
    kept, outcomes = [], []
    for arrival in arrivals:
        sequence = greedy(
            [(arrival["family"] + at) % 7 for at in range(arrival["length"])],
            arrival["max_tokens"],
            priority=arrival["priority"],
            logprobs=1,
            score_prompt=arrival["scored"],
        )
        generator.add(sequence)
        for interrupt in arrival["interruptions"]:
            outcomes += generator.step(lambda priority, interrupt=interrupt: interrupt)
        if arrival["abandoned"]:
            generator.remove(sequence)
        else:
            kept.append(sequence)
    outcomes += run_all(generator)

    assert generator.load() == Load(cache_tokens=pages * 16)
    for sequence in kept:
        assert answer_of(sequence) == paper_answer(sequence.prompt, sequence.max_tokens)
        assert sum(outcome.last for outcome in outcomes if outcome.work is sequence) == 1
        if sequence.score_prompt:
            best = [paper_next(sequence.prompt[:end]) for end in range(1, len(sequence.prompt))]
            assert [score.top[0][0] for score in sequence.prompt_scores] == best


def test_overflowed_logits_fail_their_own_sequence_alone():
    class Overflowing(PaperDecoder):
        def _logits(self, chunk):
            return super()._logits(chunk) * (np.nan if chunk.tokens == [99] else 1)

    broken, sound = greedy([99], 3), greedy([1], 3)
    outcomes = run_all(Generator(Overflowing()), [broken, sound])
    [failure] = [outcome.result for outcome in outcomes if outcome.work is broken]
    assert isinstance(failure, RequestError)
    assert answer_of(sound) == paper_answer([1], 3)


@settings(max_examples=60)
@given(st.integers(1, 3), st.integers(3, 12), st.booleans(), st.integers(0, 9))
def test_seeds_penalties_grammars_and_endings_survive_preemption_and_running_ahead(
    max_batch, pages, ahead, gap
):
    def sequences():
        made = [greedy([n, 1], 40, end_tokens=frozenset({n})) for n in range(5)]
        for n, sequence in enumerate(made):
            penalties = {"frequency_penalty": n % 2, "presence_penalty": n % 3}
            sequence.sampler = Sampler(Sampling(0.3, seed=n, logit_bias={n: -1}, **penalties))
            sequence.priority, sequence.grammar = -(n // 2), OtherParity() if n % 3 else None
        return made

    alone, together = sequences(), sequences()
    for sequence in alone:
        run_all(Generator(PaperDecoder()), [sequence])
    generator = Generator(PaperDecoder(max_batch, 8, pages, ahead))
    for sequence in together:
        generator.add(sequence)
        for _ in range(gap):
            generator.step(lambda priority: False)
    run_all(generator)
    assert list(map(answer_of, together)) == list(map(answer_of, alone))


def test_the_next_step_starts_before_the_last_ones_token_is_known():
    decoder = PaperDecoder(runs_ahead=True)
    run_all(Generator(decoder), [sequence := greedy([1, 2], 5)])
    assert [chunks[0].tokens[0] < 0 for chunks in decoder.steps] == [False, True, True, True, True]
    assert answer_of(sequence) == paper_answer([1, 2], 5)


@pytest.mark.parametrize("pages", [64, 12])
def test_steps_overlap_while_requests_wait_and_prefill_and_grammars_run(pages):
    decoder = PaperDecoder(kv_pages=pages, runs_ahead=True)
    sequences = [
        greedy([n % 26] * (5 + 7 * n % 60), 5 + n % 20, priority=n % 2, grammar=OtherParity())
        for n in range(40)
    ]
    run_all(Generator(decoder), sequences)
    assert np.mean(decoder.overlaps) > 0.97
    for sequence in sequences:
        assert [it % 2 for it in answer_of(sequence)] == ([1, 0] * 20)[: sequence.max_tokens]


def test_a_page_whose_last_token_is_on_the_device_is_cached_under_its_true_key():
    generator = Generator(PaperDecoder(runs_ahead=True))
    generator.add(first := greedy(range(14), 9))
    generator.step(lambda priority: False)
    run_all(generator, [greedy(range(1, 30), 1)])
    run_all(generator, [again := greedy(first.tokens, 1)])
    assert again.cached_tokens == 16


def test_only_the_same_salt_finds_a_cached_prefix():
    generator = Generator(PaperDecoder())
    sequences = [greedy(range(40), 1, cache_salt=salt) for salt in ("a", "b", "", "a")]
    for sequence in sequences:
        run_all(generator, [sequence])
    assert [sequence.cached_tokens for sequence in sequences] == [0, 0, 0, 32]
