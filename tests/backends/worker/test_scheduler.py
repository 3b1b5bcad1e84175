from backends.worker.driving import PaperDecoder, answer_of, greedy, paper_answer, run_all
from crossdock_backends.worker.generator import Generator


def started(decoder, sequences, steps=1, **options):
    generator = Generator(decoder, **options)
    for sequence in sequences:
        generator.add(sequence)
    step(generator, steps)
    return generator


def step(generator, count=1):
    for _ in range(count):
        generator.step(lambda priority: False)


def sizes(chunks):
    return [len(chunk.tokens) for chunk in chunks]


def test_a_long_prompt_is_read_in_chunks_beside_running_answers():
    decoder = PaperDecoder(step_tokens=32)
    generator = started(decoder, [greedy([1], 9)])
    generator.add(greedy(range(70), 1))
    step(generator, 3)
    assert [sizes(chunks) for chunks in decoder.steps[1:]] == [[1, 31], [1, 31], [1, 8]]


def test_waiting_work_starts_by_priority_then_by_age():
    sequences = [greedy([1], 1, priority=priority) for priority in (100, 0, -1, 0)]
    outcomes = run_all(Generator(PaperDecoder(max_batch=1)), sequences)
    assert [sequences.index(outcome.work) for outcome in outcomes] == [2, 1, 3, 0]


def test_an_urgent_prompt_has_its_step_to_itself_and_then_batch_work_rides_along():
    decoder = PaperDecoder()
    generator = started(decoder, [greedy([n], 9, priority=100) for n in (1, 2)])
    generator.add(greedy(range(10), 9))
    generator.add(greedy(range(1, 60), 9, priority=100))
    step(generator, 2)
    assert [sizes(chunks) for chunks in decoder.steps[1:]] == [[10], [1, 1, 1, 4]]


def test_steps_of_batch_work_alone_are_half_as_long():
    decoder = PaperDecoder(step_tokens=32)
    started(decoder, [greedy(range(70), 1, priority=100)])
    assert sizes(decoder.steps[0]) == [16]


def test_running_ahead_puts_no_more_batch_work_before_an_urgent_prompt():
    decoder = PaperDecoder(step_tokens=32, runs_ahead=True)
    generator = started(decoder, [greedy([1] * 200, 1, priority=100)], steps=3)
    assert [sizes(chunks) for chunks in decoder.steps[-2:]] == [[8], [8]]
    generator.add(urgent := greedy(range(10), 9))
    step(generator, 2)
    assert urgent.generated == 1
    assert [sizes(chunks) for chunks in decoder.steps[4:]] == [[10], [1, 5]]


def test_urgent_work_takes_the_slot_of_the_newest_batch_work():
    older, newer = (greedy([n], 9, priority=100) for n in (1, 2))
    generator = started(PaperDecoder(max_batch=2), [older, newer])
    generator.add(urgent := greedy([3], 3))
    step(generator, 2)
    assert [it.generated for it in (urgent, older, newer)] == [2, 2, 1]
    run_all(generator)
    assert answer_of(newer) == paper_answer([2], 9)


def test_urgent_work_takes_the_pages_of_batch_work():
    batch = greedy(range(40), 9, priority=100)
    generator = started(PaperDecoder(kv_pages=4), [batch], steps=4)
    generator.add(urgent := greedy(range(1, 31), 2))
    step(generator)
    assert (urgent.generated, generator.load().waiting) == (1, 1)
    run_all(generator)
    assert answer_of(batch) == paper_answer(range(40), 9)


def test_equal_priority_waits_for_a_slot():
    generator = started(PaperDecoder(max_batch=1), [first := greedy([1], 9)])
    generator.add(second := greedy([2], 9))
    step(generator, 3)
    assert (first.generated, second.generated) == (4, 0)


def test_choices_of_one_prompt_read_it_once():
    decoder = PaperDecoder(step_tokens=256)
    run_all(Generator(decoder), [greedy(range(50), 1) for _ in range(3)])
    assert [sizes(chunks) for chunks in decoder.steps] == [[50], [2, 2]]


def test_without_the_prefix_cache_every_prompt_is_read():
    decoder = PaperDecoder(step_tokens=256)
    generator = started(decoder, [greedy(range(50), 1)], prefix_cache=False)
    run_all(generator, [greedy(range(50), 1)])
    assert [sizes(chunks) for chunks in decoder.steps] == [[50], [50]]
