"""What the router relies on in an engine that generates text. See docs/engines.md."""

import contextlib
from dataclasses import dataclass

import pytest

from contract.subject import Subject
from crossdock_backends import probe
from crossdock_backends.failures import EngineError, EngineFailure
from support.waiting import until
from support.writer import Writer


@dataclass(frozen=True)
class Habits:
    # The status for a model that it lacks. With 200, only its model list shows a change of model.
    unknown_model: tuple[int, ...] = (404,)
    # Behaviours that `needs` can name beside the dialect's features, and that this engine lacks.
    lacks: tuple[str, ...] = ()
    # The answers whose usage covers one choice only: (the field that made several, streamed).
    counts_one_choice: tuple[tuple[str, bool], ...] = ()


# Where engines rightly differ, beyond the features and gauges of their dialects.
HABITS = {
    "crossdock": Habits(),
    "vllm": Habits(),
    "sglang": Habits(unknown_model=(200,)),
    "llamacpp": Habits(
        unknown_model=(200,),
        lacks=("hang-ups without a stream",),
        counts_one_choice=(("prompt", False), ("n", False)),
    ),
    "transformers": Habits(unknown_model=(400,), lacks=("prompt lists", "stop strings")),
    "openai": Habits(unknown_model=(200, 400, 404)),  # any other server
}
BEHAVIOURS = {"prompt lists", "stop strings", "hang-ups without a stream"}

QUESTION = "Name a large port in Europe, and say at length what passes through it."
OPENING = "The ships that come into the port of Rotterdam each morning carry"
ASKS = {
    "chat": {"messages": [{"role": "user", "content": QUESTION}], "max_tokens": 6},
    "completions": {"prompt": OPENING, "max_tokens": 6},
    "responses": {"input": QUESTION, "max_output_tokens": 16},
}
SHORT = ASKS["completions"]
# A model goes on counting until its limit.
ENDLESS = {"prompt": "one two three " * 100, "max_tokens": 1500}

routes = pytest.mark.parametrize("route", ASKS)
resumable_routes = pytest.mark.parametrize("route", ["chat", "completions"])
streams = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@pytest.fixture
def habits(subject):
    return HABITS[subject.engine]


@pytest.fixture
def needs(request, subject, habits):
    """A test of what the dialect lacks still runs, and must fail: else the dialect is wrong."""

    has = subject.features | BEHAVIOURS.difference(habits.lacks)
    has |= {"gauges"} if subject.dialect.gauges else set()

    def mark(*features):
        if missing := sorted(set(features) - has):
            reason = f"{subject.engine} lacks {', '.join(missing)}"
            # The openai dialect stands for any server, and an operator may turn off what works.
            strict = subject.engine != "openai" and not subject.changes
            failures = (AssertionError, EngineFailure)
            request.applymarker(pytest.mark.xfail(reason=reason, strict=strict, raises=failures))

    return mark


@pytest.fixture
async def resumer(name, subject, stack):
    """The fakes repeat words, and have no tokens to go on from. The writer stands in for them."""
    if not name.startswith("fake-"):
        return subject
    writer = await stack.engine(Writer, by_ids=subject.dialect.resumes_by_ids)
    found = Subject(writer.url, subject.engine)
    stack.cleanup.callback(found.origin.close)
    await found.identify()
    return found


@pytest.fixture
def asks(name):
    in_its_template = SHORT | {"prompt": f"<user>{OPENING}<end><assistant>"}
    return ASKS | {"completions": in_its_template} if name.startswith("fake-") else ASKS


def only_if(dialect_resumes_so):
    """Unlike with `needs`, an engine may well manage what the router never asks of it."""
    if not dialect_resumes_so:
        pytest.skip("The router does not resume answers this way on this engine.")


def going_on_from(text):
    messages = [*ASKS["chat"]["messages"], {"role": "assistant", "content": text}]
    return {"messages": messages, "continue_final_message": True, "add_generation_prompt": False}


async def status_of(answer):
    try:
        await answer
    except EngineError as error:
        return error.status
    return 200


def endless(subject, **fields):
    return contextlib.closing(subject.send("completions", ENDLESS | fields, lambda data: True))


async def test_it_is_healthy_and_lists_its_model(subject):
    await probe.check_health(subject.origin, subject.dialect)
    assert subject.model in (await probe.read_inventory(subject.origin)).models


@routes
async def test_it_passes_the_routers_test_request(subject, needs, route):
    needs(route)
    await probe.send_test(subject.origin, subject.model, route, {}, 60)


@routes
async def test_a_stream_has_the_text_and_usage_of_the_whole_answer(subject, needs, route):
    needs(route)
    whole = await subject.ask(route, **ASKS[route])
    streamed = await subject.ask(route, **ASKS[route], stream=True)
    assert streamed.text == whole.text != ""
    assert streamed.usage[:2] == whole.usage[:2]
    assert min(whole.usage[:2]) > 0


@streams
@pytest.mark.parametrize("route", ["chat", "completions"])
async def test_the_token_limit_finishes_with_length(subject, needs, route, stream):
    needs(route)
    reply = await subject.ask(route, **ASKS[route] | {"max_tokens": 3}, stream=stream)
    assert (reply.finishes, reply.usage.completion) == ({0: "length"}, 3)


@streams
async def test_a_stop_string_finishes_with_stop(subject, needs, stream):
    needs("completions", "stop strings")
    word = (await subject.ask("completions", **SHORT)).text.split()[1]
    reply = await subject.ask("completions", **SHORT, stop=[word], stream=stream)
    assert reply.finishes == {0: "stop"}


async def test_an_unknown_model(subject, habits):
    answer = subject.ask("chat", **ASKS["chat"], model="no-such-model")
    assert await status_of(answer) in habits.unknown_model


@streams
@routes
async def test_a_prompt_that_is_too_long_is_the_callers_fault(subject, needs, route, stream):
    needs(route)
    text = "a " * (await subject.context_length() + 100)
    prompts = {"messages": [{"role": "user", "content": text}], "prompt": text, "input": text}
    fields = {name: prompts.get(name, value) for name, value in ASKS[route].items()}
    # Any other status would count against the endpoint.
    assert await status_of(subject.ask(route, **fields, stream=stream)) in (400, 413, 422)


@streams
async def test_n_gives_that_many_choices(subject, needs, habits, stream):
    needs("n")
    fields = ASKS["chat"] | {"max_tokens": 2, "temperature": 0.1, "stream": stream}
    one, two = [await subject.ask("chat", **fields, n=n) for n in (1, 2)]
    assert two.finishes == {0: "length", 1: "length"}
    assert two.usage[:2] == (
        one.usage.prompt,
        2 if ("n", stream) in habits.counts_one_choice else 4,
    )


@streams
async def test_a_list_of_prompts_gives_a_choice_for_each(subject, needs, habits, stream):
    needs("completions", "prompt lists")
    one = await subject.ask("completions", **SHORT)
    two = await subject.ask("completions", **SHORT | {"prompt": [OPENING] * 2}, stream=stream)
    assert two.finishes == {0: "length", 1: "length"}
    counted = 1 if ("prompt", stream) in habits.counts_one_choice else 2
    assert two.usage[:2] == (one.usage.prompt * counted, one.usage.completion * counted)


@pytest.mark.parametrize("prompt", [[504, 3426, 314], [[504, 3426, 314]]], ids=["flat", "nested"])
async def test_token_ids_are_a_prompt(subject, needs, prompt):
    needs("completions", "token_ids")
    assert (await subject.ask("completions", prompt=prompt, max_tokens=1)).usage.prompt == 3


async def test_logprobs_come_for_each_token(subject, needs):
    needs("logprobs")
    reply = await subject.ask("chat", **ASKS["chat"], logprobs=True, top_logprobs=1)
    scores = (reply.choices[0].get("logprobs") or {}).get("content") or []
    assert len(scores) == reply.usage.completion
    assert all(score["logprob"] <= 0 and score["top_logprobs"] for score in scores)


async def test_echo_puts_the_prompt_first(subject, needs):
    needs("completions", "echo")
    plain = await subject.ask("completions", **SHORT)
    assert (await subject.ask("completions", **SHORT, echo=True)).text == OPENING + plain.text


async def test_echo_with_logprobs_scores_the_prompt(subject, needs):
    needs("completions", "prompt_logprobs")
    reply = await subject.ask("completions", prompt=OPENING, max_tokens=1, echo=True, logprobs=1)
    scores = (reply.choices[0].get("logprobs") or {}).get("token_logprobs") or []
    assert len(scores) == reply.usage.prompt + 1
    assert scores[0] is None
    assert all(score <= 0 for score in scores[1:])


@resumable_routes
async def test_it_goes_on_from_an_answers_text(resumer, asks, route):
    only_if("resume" in resumer.features)
    whole = await resumer.ask(route, **asks[route])
    start = await resumer.ask(route, **asks[route] | {"max_tokens": 2})
    longer = {"prompt": asks["completions"]["prompt"] + start.text}
    fields = going_on_from(start.text) if route == "chat" else longer
    rest = await resumer.ask(route, **fields, max_tokens=4, stream=True)
    assert start.text + rest.text == whole.text
    assert sum(rest.usage[:2]) == sum(whole.usage[:2])


async def test_it_reads_the_white_space_that_ends_a_partial_answer(resumer):
    only_if("resume" in resumer.features and not resumer.dialect.trims_answers)
    bare, spaced = [
        await resumer.ask("chat", **going_on_from(text), max_tokens=1) for text in ("A", "A\n")
    ]
    assert spaced.usage.prompt > bare.usage.prompt


@resumable_routes
async def test_it_goes_on_from_token_ids(resumer, asks, route):
    only_if("resume" in resumer.features and resumer.dialect.resumes_by_ids)
    fields = asks[route] | {"stream": True, "return_token_ids": True}
    whole = await resumer.ask(route, **fields)
    assert (len(whole.prompt_ids), len(whole.ids)) == whole.usage[:2]
    start = await resumer.ask(route, **fields | {"max_tokens": 2})
    ids = start.prompt_ids + start.ids
    given = (
        {"kv_transfer_params": {"prompt_token_ids": ids}} if route == "chat" else {"prompt": ids}
    )
    rest = await resumer.ask(route, **fields | given | {"max_tokens": 4})
    assert rest.prompt_ids == ids
    assert (start.text + rest.text, start.ids + rest.ids) == (whole.text, whole.ids)


async def test_it_merges_chunks_but_sends_the_first_token_alone(resumer, asks):
    only_if(resumer.dialect.resumes_by_ids)
    fields = asks["completions"] | {"stream": True, "return_token_ids": True, "stream_interval": 4}
    reply = await resumer.ask("completions", **fields)
    assert [len(choice["token_ids"]) for choice in reply.choices] == [1, 4, 1]


async def test_its_gauges_count_each_sequence(subject, needs):
    needs("gauges")
    gauges = await subject.gauges()
    assert gauges, "It shows no gauges. Are its metrics on?"
    assert len(gauges.keys() - {"cache_tokens"}) == len(subject.dialect.gauges)
    await until(lambda: subject.holds(0))
    with endless(subject, n=2, temperature=0.1, stream=True):
        await until(lambda: subject.holds(2))
        assert 0 <= (await subject.gauges()).get("kv_usage", 0) <= 1


# Last, and the stream first: an engine that misses a hang-up stays busy for a while.
@pytest.mark.parametrize("stream", [True, False], ids=["streamed", "whole"])
async def test_a_hang_up_frees_the_slot(subject, needs, stream):
    needs("gauges", *() if stream else ["hang-ups without a stream"])
    assert await subject.gauges(), "Only gauges can show this. Are its metrics on?"
    await until(lambda: subject.holds(0))
    with endless(subject, stream=True) as earlier:
        await until(lambda: subject.holds(1))
        with endless(subject, stream=stream):
            await until(lambda: subject.holds(2))
        await until(lambda: subject.holds(1), 15)  # SGLang looks only every 4 s
        assert not earlier.done.done(), "The request ran to its end, as the one before it did."
    await until(lambda: subject.holds(0))
