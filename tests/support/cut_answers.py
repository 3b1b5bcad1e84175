"""Cuts answers at every event behind a real router, and compares them with the engine's own."""

import asyncio
import contextlib
import functools
import itertools
import json
from dataclasses import dataclass, field
from enum import StrEnum

from support.cutting import GENERATE, CuttingProxy
from support.engine import MODEL
from support.stack import chat, policy, pool

_LOGPROB_TOLERANCE = 1e-3  # Batching and prefill change the order of sums.
_MAX_WARM_UP_CALLS = 10
# A busy vLLM merges tokens into one chunk, and some parsers then read a stream differently. So a
# stream is asked for this many times before its text is trusted or blamed.
_STREAM_TRIES = 3
_PORT = {"type": "object", "properties": {"port": {"type": "string"}}, "required": ["port"]}
_TOOLS = [{"type": "function", "function": {"name": "tide", "parameters": _PORT}}]


@dataclass(frozen=True)
class Case:
    """A request, the model's raw answer to it, and texts that the engine must find in that."""

    name: str
    body: dict
    raw: str
    holds: dict[str, str]

    @property
    def path(self):
        return "/v1/chat/completions" if "messages" in self.body else "/v1/completions"

    @property
    def is_long_chat(self):
        """Whether the router, which cannot know that it is short, should use the token API."""
        return "messages" in self.body and "max_tokens" not in self.body


def cases_for(parsers):
    """The answers to cut, in the form that `parsers` read."""

    def case(name, question, reasoning="", text="", ports=(), holds=None, **fields):
        reasoning = reasoning if parsers.reasoning else ""
        calls = [("tide", {"port": port}) for port in ports]
        body = chat(question, temperature=0, **fields) | ({} if reasoning else parsers.no_reasoning)
        found = {"reasoning": reasoning, "content": text, "calls": ports[-1] if ports else ""}
        return Case(name, body, parsers.write(reasoning, text, calls), holds or found)

    ferry = {"question": "When?", "text": "It sails at noon. Then it rests."}
    stopped = {"content": "It sails", "finish": "stop noon. Then"}
    cases = [
        case("plain text", **ferry),
        case("multi-byte characters", "Where?", text="To 港 by 🚢."),
        case("stop string", **ferry, stop=["noon. Then"], holds=stopped),
        case("nearly a stop string", **ferry, stop=["noon. Then we"]),
        case("max_tokens", **ferry, max_tokens=6, holds={"content": "It", "finish": "length"}),
        case("logprobs", **ferry, logprobs=True, top_logprobs=2),
        case("return_token_ids", **ferry, return_token_ids=True),
    ]
    if parsers.reasoning:
        tide = {
            "question": "Now?",
            "reasoning": "The tide is low. Wait for it.",
            "text": "Not yet.",
        }
        cases += [
            case("reasoning", **tide),
            case("reasoning and an unused stop string", **tide, stop=["never"]),
            case("stop string in reasoning", **tide, stop=["low. Wait"], holds={"finish": "Wait"}),
        ]
    if parsers.tools:
        cases += [
            case("a < b with tools", "Code?", "Compare.", "Use if (a < b) here.", tools=_TOOLS),
            case("one tool call", "Cork?", "Look.", ports=["Cork"], tools=_TOOLS),
            case("two tool calls", "Both?", ports=["Cork", "Oslo"], tools=_TOOLS),
        ]
    completion = {"model": MODEL, "prompt": "The crane", "temperature": 0, "max_tokens": 2000}
    rest = " lifts 箱 all day."
    return [*cases, Case("completion", completion, rest, {"content": rest})]


@dataclass
class Answer:
    """What a caller has once it has joined a reply's chunks, without ids and times."""

    content: str = ""
    reasoning: str = ""
    calls: str = ""
    scored_tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    token_ids: list = field(default_factory=list)
    prompt_token_ids: list = field(default_factory=list)
    finish: str = ""  # Each finish reason that was sent, with its stop reason.
    usage: list = field(default_factory=list)

    def differences(self, own, *, unfinished=False):
        """The fields that are not those of `own`, or if `unfinished`, that do not begin them."""
        found = {}
        for name, value in vars(self).items():
            wanted = getattr(own, name)[: len(value) if unfinished else None]
            same = value == wanted
            if name == "logprobs" and len(value) == len(wanted):
                pairs = zip(value, wanted, strict=True)
                same = all(abs(ours - theirs) < _LOGPROB_TOLERANCE for ours, theirs in pairs)
            if not same:
                found[name] = f"{value!r:.200}, not {wanted!r:.200}"
        return found

    @classmethod
    def join(cls, chunks):
        answer, calls = cls(), {}
        for chunk in chunks:
            answer.prompt_token_ids += chunk.get("prompt_token_ids") or []
            if usage := chunk.get("usage"):
                answer.usage = [usage[f"{k}_tokens"] for k in ("prompt", "completion", "total")]
            for choice in chunk.get("choices") or ():
                message = choice.get("delta") or choice.get("message") or {}
                answer.content += message.get("content") or choice.get("text") or ""
                answer.reasoning += message.get("reasoning") or ""
                for at, call in enumerate(message.get("tool_calls") or ()):
                    index, function = call.get("index", at), call.get("function") or {}
                    parts = call.get("id") and "#", function.get("name"), function.get("arguments")
                    calls[index] = calls.get(index, f"[{index}]") + "".join(filter(None, parts))
                for entry in (choice.get("logprobs") or {}).get("content") or ():
                    scored = [entry, *entry.get("top_logprobs", ())]
                    answer.scored_tokens.append([(s.get("token"), s.get("bytes")) for s in scored])
                    answer.logprobs += [each["logprob"] for each in scored]
                answer.token_ids += choice.get("token_ids") or []
                answer.prompt_token_ids += choice.get("prompt_token_ids") or []
                if reason := choice.get("finish_reason"):
                    answer.finish += f"{reason} {choice.get('stop_reason') or ''};"
        answer.calls = "".join(calls.values())
        return answer


@dataclass
class Reply:
    """An answer, and how it arrived."""

    answer: Answer
    resumes: int = 0
    pieces: list = field(default_factory=list)
    status: int = 200
    ended_in_error: bool = False
    flaw: str = ""  # What is wrong with the reply, whatever its answer is.


async def ask(session, url, case, *, stream):
    """Sends a case to an engine or a router. Work that is not streamed asks for the batch lane."""
    streaming = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    headers = {} if stream else {"x-crossdock-lane": "batch"}
    async with session.post(url + case.path, json=case.body | streaming, headers=headers) as reply:
        raw = await reply.read()
    if reply.status != 200:
        return Reply(
            Answer(), status=reply.status, flaw=f"status {reply.status}: {raw.decode():.200}"
        )
    if not stream:
        resumes = int(reply.headers.get("x-crossdock-resumes", 0))
        return Reply(Answer.join([json.loads(raw)]), resumes)
    chunks = _chunks(raw)
    resumes = max([0, *(chunk.get("crossdock", {}).get("resumes", 0) for chunk in chunks)])
    reply = Reply(Answer.join(chunks), resumes, _pieces(chunks))
    reply.ended_in_error = any("error" in chunk for chunk in chunks)
    if len({chunk.get("id") for chunk in chunks if "error" not in chunk}) > 1:
        reply.flaw = "its chunks have several ids"
    elif not reply.ended_in_error and not raw.endswith(b"data: [DONE]\n\n"):
        reply.flaw = "it ends with neither [DONE] nor an error"
    return reply


def _chunks(raw):
    return [json.loads(line[6:]) for line in raw.split(b"\n") if line.startswith(b"data: {")]


def _pieces(chunks):
    """The text and reasoning of each chunk that has any."""
    answers = (Answer.join([chunk]) for chunk in chunks)
    return [(each.content, each.reasoning) for each in answers if each.content or each.reasoning]


class Outcome(StrEnum):
    """What became of one call."""

    UNCUT = "uncut"
    # There was nothing to resume: the cut came after the last token, or before the first. For a
    # stream, that is the first token that its parsers let through to the caller.
    AT_AN_END = "cut at an end"
    RESUMED = "resumed"
    RESTARTED = "restarted"
    ERROR_EVENT = "ended in an error event"
    FAILED = "got an error status"


@dataclass(frozen=True)
class Trial:
    """One call through the router. It has a `fault` if the caller got anything but the answer."""

    case: Case
    stream: bool
    token_api: bool
    cut_after: int | None
    outcome: Outcome
    fault: str
    # The engine's own streamed and plain answers are equal. Where they are not, the rest of a
    # stream may have no reading that fits what the caller has had.
    parsers_agree: bool

    def __str__(self):
        how = ("streamed" if self.stream else "not streamed", f"token API {self.token_api}")
        cut = "" if self.outcome is Outcome.UNCUT else f", cut after {self.cut_after} events"
        return f"{self.case.name} ({', '.join(how)}{cut}): {self.fault or self.outcome}"


async def _own_replies(session, engine_url, case):
    """The engine's plain and streamed replies, checked to hold what the case is meant to test."""
    plain = await ask(session, engine_url, case, stream=False)
    streams = [await ask(session, engine_url, case, stream=True) for _ in range(_STREAM_TRIES)]
    streamed = max(streams, key=lambda reply: len(reply.pieces))
    assert not (plain.flaw or streamed.flaw or streamed.ended_in_error), (case, plain, streamed)
    for name, text in case.holds.items():
        assert text in getattr(plain.answer, name), (case, plain)
    return plain, streamed


async def cut_everywhere(stack, engine_url, engine, cases, *, token_api, endpoints=2, routers=4):
    """The trials of each case, streamed and not: once uncut, and then cut after each event.

    `engine` is the pool's dialect. A proxy cuts the next stream that it sees, so each router takes
    one call at a time. Several routers share the cases, which lets the engine batch them.
    """
    own = {case.name: await _own_replies(stack.session, engine_url, case) for case in cases}
    longest_first = sorted(cases, key=lambda case: -len(case.raw))
    sweeps, trials = itertools.product(longest_first, (True, False)), []

    async def run_router():
        async with contextlib.AsyncExitStack() as cleanup:
            proxy = CuttingProxy(engine_url, endpoints=endpoints, token_api=token_api)
            await cleanup.enter_async_context(proxy)
            front = await stack.router(policy(pool(*proxy.urls, engine=engine)))
            cleanup.push_async_callback(front.stop)
            # The router may learn of the token API only while its first calls run.
            for _ in range(_MAX_WARM_UP_CALLS if token_api else 0):
                await ask(stack.session, front.url, cases[0], stream=False)
                if any(seen.generates and seen.path == GENERATE for seen in proxy.seen):
                    break
            for case, stream in sweeps:
                ask_router = functools.partial(ask, stack.session, front.url, case, stream=stream)
                trials.extend(await _sweep(ask_router, proxy, case, stream, *own[case.name]))

    async with asyncio.TaskGroup() as group:
        for _ in range(routers):
            group.create_task(run_router())
    return trials


async def _sweep(ask_router, proxy, case, stream, plain, streamed):
    """One uncut call, and then ever later cuts until the engine's stream ends before the cut."""
    trials, agree = [], not streamed.answer.differences(plain.answer)
    for cut_after in itertools.chain([None], itertools.count()):
        for _ in range(_STREAM_TRIES):
            proxy.seen.clear()
            proxy.cut_after, proxy.every_token = cut_after, cut_after is not None
            reply = await ask_router()
            requests = [seen for seen in proxy.seen if seen.generates]
            outcome = _outcome(reply, requests, stream)
            fault = _fault(reply, outcome, stream, plain.answer, streamed.answer)
            if not (fault and stream and _was_chunked_otherwise(requests, streamed)):
                break
        trials.append(Trial(case, stream, proxy.token_api, cut_after, outcome, fault, agree))
        if cut_after is not None and outcome is Outcome.UNCUT:
            break
    return trials


def _was_chunked_otherwise(requests, streamed):
    """Whether a stream that the engine gave the router is no part of the engine's own stream."""
    own = streamed.pieces
    return any(
        all(own[at : at + len(pieces)] != pieces for at in range(len(own) + 1))
        for pieces in (_pieces(_chunks(b"".join(seen.events))) for seen in requests)
    )


def _outcome(reply, requests, stream):
    cut = next((seen for seen in requests if seen.was_cut), None)
    if cut is None:
        return Outcome.UNCUT
    if reply.status != 200:
        return Outcome.FAILED
    if reply.ended_in_error:
        return Outcome.ERROR_EVENT
    if reply.resumes:
        return Outcome.RESUMED
    passed = Answer.join(_chunks(b"".join(cut.events)))
    had_begun = (
        passed.content or passed.reasoning or passed.calls or (passed.token_ids and not stream)
    )
    return Outcome.RESTARTED if had_begun and requests[-1] is not cut else Outcome.AT_AN_END


def _fault(reply, outcome, stream, plain, streamed):
    if reply.flaw:
        return reply.flaw
    if reply.ended_in_error and outcome is Outcome.UNCUT:
        return "it ends in an error, though it was not cut"
    # An engine's parsers may read a stream and a whole answer differently. A stream that was cut
    # may be finished from the whole answer's reading.
    accepted = (
        [plain] if not stream else [streamed] if outcome is Outcome.UNCUT else [streamed, plain]
    )
    found = [reply.answer.differences(own, unfinished=reply.ended_in_error) for own in accepted]
    return "; ".join(f"{name} is {text}" for name, text in min(found, key=len).items())


def faults(trials):
    return [str(trial) for trial in trials if trial.fault]


def resumed_share(trials):
    """Of the cuts that left something to resume, the share that resumed. None if there are none."""
    outcomes = [t.outcome for t in trials if t.outcome not in (Outcome.UNCUT, Outcome.AT_AN_END)]
    return outcomes.count(Outcome.RESUMED) / len(outcomes) if outcomes else None


def check_resuming(trials):
    """Asserts that the token API resumes all long unstreamed chat, and 90% of streams."""
    whole = [trial for trial in trials if not trial.stream and trial.case.is_long_chat]
    assert [str(trial) for trial in whole if trial.outcome is Outcome.RESTARTED] == []
    resumed = {trial.case.name for trial in whole if trial.outcome is Outcome.RESUMED}
    assert resumed == {trial.case.name for trial in whole}
    streams = [trial for trial in trials if trial.stream and trial.parsers_agree]
    failed = [str(trial) for trial in streams if trial.outcome is Outcome.ERROR_EVENT]
    assert resumed_share(streams) >= 0.9, "\n".join(failed)
