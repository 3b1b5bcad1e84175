"""The engine under test, reached through the router's own client and judges."""

import json
import math
from dataclasses import dataclass

from crossdock_backends import probe
from crossdock_backends.answers import judge_answer
from crossdock_backends.client import Origin
from crossdock_backends.dialects import DIALECTS, with_changes
from crossdock_backends.failures import StaleConnection, read_error
from crossdock_backends.routes import PATHS
from crossdock_backends.sse import parse_event
from crossdock_backends.streams import StreamJudge
from crossdock_backends.usage import Tokens

_LONGEST_CONTEXT = 1_100_000


@dataclass
class Reply:
    parts: list[dict]  # the whole answer, or each event
    usage: Tokens | None

    @property
    def choices(self):
        return [choice for part in self.parts for choice in part.get("choices") or ()]

    @property
    def finishes(self):
        """By the choice's index."""
        return {c["index"]: c["finish_reason"] for c in self.choices if c.get("finish_reason")}

    @property
    def prompt_ids(self):
        places = (self.parts[0], self.choices[0])
        return next(filter(None, (place.get("prompt_token_ids") for place in places)), [])

    @property
    def ids(self):
        return [token for choice in self.choices for token in choice.get("token_ids") or ()]

    @property
    def text(self):
        return "".join([*map(_choice_text, self.choices), *map(_response_text, self.parts)])


def _choice_text(choice):
    message = choice.get("message") or choice.get("delta") or {}
    thought = message.get("reasoning") or message.get("reasoning_content") or ""
    return thought + (message.get("content") or choice.get("text") or "")


def _response_text(part):
    if part.get("type", "").endswith("_text.delta"):
        return part["delta"]
    items = part.get("output") or ()
    return "".join(piece["text"] for item in items for piece in item.get("content") or ())


class Subject:
    def __init__(self, url, engine=None, model=None, key=None, features=(), context=0):
        self.origin = Origin(url, key=key)
        self.engine, self.model, self.context = engine, model, context
        self.changes = features

    async def identify(self):
        """Fills in what was not given, as the router does."""
        await probe.find_api_path(self.origin)
        found = await probe.read_inventory(self.origin, required=not self.model)
        self.engine = self.engine or (found.engine if found.engine in DIALECTS else "openai")
        assert self.engine in DIALECTS, f"ENGINE must be one of {', '.join(DIALECTS)}."
        assert self.model or len(found.models) == 1, f"Set ENGINE_MODEL to one of {found.models}."
        self.model = self.model or min(found.models)
        self.dialect = DIALECTS[self.engine]
        self.features = with_changes(self.dialect.features, self.changes)

    async def context_length(self):
        if self.context:
            return self.context
        status, body = await self.origin.get("/v1/models", probe.PROBE_SECONDS)
        listing = json.loads(body) if status == 200 else []
        cards = listing["data"] if isinstance(listing, dict) else listing
        lengths = {card["id"]: card.get("max_model_len") for card in cards}
        return lengths.get(self.model) or _LONGEST_CONTEXT

    def send(self, route, fields, on_stream=None):
        body = {"model": self.model, "temperature": 0} | fields
        if body.get("stream") and route != "responses":
            body["stream_options"] = {"include_usage": True}
        return self.origin.post(PATHS[route], json.dumps(body).encode(), "", math.inf, on_stream)

    async def ask(self, route, **fields):
        """Raises what the router would conclude, unless the answer is complete."""
        judge, passed = StreamJudge(True, per_prompt=fields.get("n", 1)), []
        exchange = self.send(route, fields, lambda data: passed.append(judge.feed(data)))
        try:
            await exchange.done
        except StaleConnection:  # llama.cpp closes after each stream, and does not say so
            return await self.ask(route, **fields)
        finally:
            exchange.close()
        if exchange.status != 200:
            raise read_error(exchange.body, exchange.status)
        assert exchange.streamed == fields.get("stream", False)
        if not exchange.streamed:
            _, usage = judge_answer(exchange.body, route, fields.get("n", 1))
            return Reply([json.loads(exchange.body)], usage)
        passed.append(judge.end())
        if judge.failure:
            raise judge.failure
        assert judge.complete, "The stream ended with no finish reason."
        events = filter(None, b"".join(passed).split(b"\n\n"))
        return Reply([json.loads(parse_event(event)[1]) for event in events], judge.usage)

    async def gauges(self):
        return await probe.read_gauges(self.origin, self.dialect)

    async def holds(self, sequences):
        gauges = await self.gauges()
        return bool(gauges) and gauges["running"] + gauges["waiting"] == sequences
