"""Answers cut at every token must equal the unbroken answer, through a real router."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from crossdock_router.calls.resuming.seams import before_stop
from support.engine import MODEL, chunk, event, sends
from support.stack import chat, job_file, policy, pool, text_of
from support.writer import Generation, Writer

TOOLS = {"tools": [{"type": "function", "function": {"name": "tool"}}]}
CASES = {
    "words": chat("The tide comes in.\n\n  Then it goes out."),
    "characters": chat("Un café 🦄 港の船 ok, déjà 港港港港 vu"),
    "a limit": chat("one two three four five six seven eight nine ten", max_tokens=9),
    "a stop string": chat("the END is not THE ENDING yet THE END. more", stop=["THE END.", "zz"]),
    "a near stop at the end": chat("so this is THE EN", stop="THE END."),
    "logprobs": chat("Un café 港 is very nice indeed", logprobs=True),
    "reasoning": chat("[think]Let me see, 港 it is.[/think]It is the port."),
    "a stop in reasoning": chat("[think]Let me see a bit. STOP it[/think]No.", stop="STOP"),
    "a tool call": chat('I will look.[call]{"port": "Oslo"}[/call][call]{}[/call]', **TOOLS),
    "a held back bracket": chat("if (a < b) then <b> it[call]{}[/call]", **TOOLS),
    "token ids": chat("Un café by THE END. more", return_token_ids=True, stop="THE END."),
    "a completion": {
        "model": MODEL,
        "prompt": "<user>Un café 港 by THE END. more<end><assistant>",
        "max_tokens": 50,
        "stop": "THE END.",
    },
}
PARSED = ["reasoning", "a stop in reasoning", "a tool call", "a held back bracket"]
PLAIN = [case for case in CASES if case not in PARSED]
TEXT_CASES = ["words", "characters", "a limit", "a stop string", "a completion"]
ENGINES = {
    "token API": {},
    "token API, no parser": {"parses": False},
    "no token API": {"scale_out": False},
    "no token API or parser": {"scale_out": False, "parses": False},
    "sglang": {"by_ids": False, "parses": False},
}


def essentials(choice, usage):
    message = choice.get("message") or {"content": choice["text"]}
    calls = [call["function"] for call in message.get("tool_calls") or ()]
    return {
        "text": (message.get("reasoning") or "", message["content"] or ""),
        "calls": calls,
        "finish": choice["finish_reason"],
        "logprobs": choice["logprobs"],
        "ids": choice.get("token_ids"),
        "usage": (usage["prompt_tokens"], usage["completion_tokens"]),
    }


def unbroken(body):
    generation = Generation(body)
    return essentials(generation.whole(), generation.usage()), generation.written


def path_of(body):
    return "/v1/chat/completions" if "messages" in body else "/v1/completions"


def joined(stream):
    """What a client makes of a stream. None if it ends in an error."""
    events = [event.removeprefix(b"data: ") for event in stream.strip().split(b"\n\n")]
    events = [event for event in events if not event.startswith(b":")]
    if events.pop() != b"[DONE]":
        return None
    chunks = [json.loads(event) for event in events]
    assert len({(chunk["id"], chunk["created"]) for chunk in chunks}) == 1
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    deltas = [choice.get("delta", {"content": choice.get("text")}) for choice in choices]
    assert sum("role" in delta for delta in deltas) == ("delta" in choices[0])
    (finish,) = [choice["finish_reason"] for choice in choices if choice["finish_reason"]]
    message = {
        name: "".join(d.get(name) or "" for d in deltas) for name in ("reasoning", "content")
    }
    message["tool_calls"] = [call for delta in deltas for call in delta.get("tool_calls", ())]
    entries = [e for c in choices if c.get("logprobs") for e in c["logprobs"]["content"]]
    ids = [number for choice in choices for number in choice.get("token_ids") or ()]
    choice = {"message": message, "finish_reason": finish, "token_ids": ids or None}
    return essentials(
        choice | {"logprobs": {"content": entries} if entries else None}, chunks[-1]["usage"]
    )


@pytest.fixture
async def fleet(stack, request):
    """Three endpoints, of which the first two to be asked break off where `cut` says."""
    kind = getattr(request, "param", "token API")
    dialect = "sglang" if kind == "sglang" else "vllm"
    writers = [await stack.engine(Writer, **ENGINES[kind]) for _ in range(3)]
    cuts = []
    for writer in writers:
        writer.cuts = cuts
    front = await stack.router(policy(pool(*writers, engine=dialect)))
    front.cuts, front.writers = cuts, writers
    return front


@pytest.fixture(autouse=True)
def no_outliers(stack):
    stack.use_limits(outlier_failures=10**6)
    stack.use_timings(short_seconds=0)


async def streamed(front, body, *cuts):
    front.cuts[:] = cuts
    asked = body | {"stream": True, "stream_options": {"include_usage": True}}
    return joined((await front.post(asked, path_of(body))).content_bytes)


async def assembled(front, body, *cuts):
    front.cuts[:] = cuts
    answer = await (await front.post(body, "/batch" + path_of(body))).json()
    return essentials(answer["choices"][0], answer["usage"])


def on(*engines):
    return pytest.mark.parametrize("fleet", engines, indirect=True)


@on("token API", "no token API", "no token API or parser")
@pytest.mark.parametrize("case", CASES)
async def test_a_whole_answer_is_the_same_wherever_it_was_cut(fleet, case):
    expected, tokens = unbroken(CASES[case])
    if case in PARSED[:2] and not fleet.writers[0].parses:
        expected = await assembled(fleet, CASES[case] | {"seed": 1})  # which is sent whole
    for cut in range(tokens + 1):
        assert await assembled(fleet, CASES[case], cut, cut // 3) == expected, cut


@pytest.mark.parametrize("case", CASES)
async def test_with_the_token_api_every_stream_resumes_and_is_the_same(fleet, case):
    expected, tokens = unbroken(CASES[case])
    got = [await streamed(fleet, CASES[case], cut, cut // 3) for cut in range(tokens + 1)]
    assert got == [expected] * len(got)


@on("token API, no parser", "no token API or parser")
@pytest.mark.parametrize("case", PLAIN)
async def test_a_stream_of_plain_text_is_the_same_wherever_it_was_cut(fleet, case):
    expected, tokens = unbroken(CASES[case])
    got = [await streamed(fleet, CASES[case], cut, cut // 3) for cut in range(tokens + 1)]
    if case in ("logprobs", "token ids") and not fleet.writers[0].scale_out:
        # A token that was reported cannot be taken back, as a cut inside a character needs.
        assert got.count(None) < len(got) / 2
        got = [answer for answer in got if answer]
    assert got == [expected] * len(got)


@on("no token API")
@pytest.mark.parametrize("case", PARSED)
async def test_without_the_token_api_a_parsed_stream_ends_in_an_error(fleet, case):
    expected, tokens = unbroken(CASES[case])
    got = [await streamed(fleet, CASES[case], cut) for cut in range(tokens + 1)]
    assert got[-2:] == [None, expected] and all(answer in (None, expected) for answer in got)


@on("sglang")
@pytest.mark.parametrize("case", TEXT_CASES)
async def test_an_engine_with_no_ids_goes_on_from_the_text(fleet, case):
    expected, tokens = unbroken(CASES[case])
    for cut in range(tokens):
        for answer in (
            await streamed(fleet, CASES[case], cut),
            await assembled(fleet, CASES[case], cut),
        ):
            assert (answer["text"], answer["finish"]) == (expected["text"], expected["finish"]), cut


@on("token API", "no token API or parser")
@pytest.mark.parametrize("case", PLAIN)
async def test_a_line_is_put_together_into_the_result_of_a_plain_call(fleet, case):
    body = CASES[case]
    plain = await (await fleet.post(body, path_of(body))).json()
    line = {"custom_id": "a", "url": path_of(body), "body": body}
    _, (result,) = await fleet.run_job(json.dumps(line).encode())
    assert sum(bool(s.body.get("stream")) for w in fleet.writers for s in w.seen) == 1
    for answer in (plain, result["response"]["body"]):
        del answer["id"], answer["created"], answer["usage"]["prompt_tokens_details"]
        answer.pop("prompt_token_ids", None), answer["choices"][0].pop("prompt_token_ids", None)
    assert result["response"]["body"] == plain


async def test_few_tokens_are_written_twice(fleet):
    fleet.cuts[:] = [100, 100, 100]
    _, (result,) = await fleet.run_job(job_file(["write 400"]))
    assert (result["crossdock"]["resumes"], result["crossdock"]["attempts"]) == (3, 1)
    assert sum(writer.tokens_written for writer in fleet.writers) < 401 + 3 * 8 + 3


@given(st.text("ab", max_size=12), st.lists(st.text("ab", min_size=1, max_size=4), max_size=2))
def test_a_seam_is_the_last_point_that_no_stop_string_can_span(text, stops):
    def is_safe(start):
        return not any(start.endswith(stop[:n]) for stop in stops for n in range(1, len(stop)))

    seam = before_stop(text, stops)
    assert text.startswith(seam) and is_safe(seam)
    assert seam == text or not is_safe(text)


async def test_an_answer_whose_chunks_cannot_be_put_together_is_sent_again_whole(front, tpu):
    stream = sends(event(chunk("one")), event(chunk([{"type": "text", "text": " two"}])))

    async def script(request, body):
        return await stream(request, body) if body.get("stream") else None

    tpu.script = script
    _, [result] = await front.run_job(job_file(["one two"]))
    assert (text_of(result), result["crossdock"]["attempts"]) == ("one two", 1)
