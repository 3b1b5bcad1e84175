"""What `response_format`, `tools` and `tool_choice` ask of an answer."""

from crossdock_backends.worker.api.bodies import (
    AllowedChoice,
    GenerationBody,
    NamedChoice,
    ToolsBody,
)
from crossdock_backends.worker.errors import RequestError
from crossdock_backends.worker.grammar import Matcher, Schema
from crossdock_backends.worker.loading import Model

_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


class Structure:
    """The constraints on one answer: its grammar, and the tools that it may call."""

    def __init__(self, model: Model, body: GenerationBody) -> None:
        self.answer = _answer_schema(model, body)
        self.tools: dict[str, Schema] = {}
        must_call = several = False
        if isinstance(body, ToolsBody):
            names, must_call = _callable(body)
            several = body.parallel_tool_calls and not isinstance(body.tool_choice, NamedChoice)
            for at, tool in enumerate(body.tools):
                if tool.function.name in names:
                    schema = {"type": "object"} | (tool.function.parameters or _NO_ARGUMENTS)
                    model.grammars.check(schema, f"tools[{at}].function.parameters")
                    self.tools[tool.function.name] = schema
        self.matcher: Matcher | None = None
        if self.tools or self.answer is not None:
            self.matcher = model.grammars.matcher(
                self.answer, self.tools, must_call=must_call, several=several
            )


def _answer_schema(model: Model, body: GenerationBody) -> Schema | None:
    asked = body.response_format
    if asked.type != "json_schema":
        return {"type": "object"} if asked.type == "json_object" else None
    param = "response_format.json_schema.schema"
    if asked.json_schema is None or asked.json_schema.schema is None:
        raise RequestError(f"'{param}' is missing.", param=param)
    model.grammars.check(asked.json_schema.schema, param)
    return asked.json_schema.schema


def _callable(body: ToolsBody) -> tuple[set[str], bool]:
    """The tools that the answer may call, and whether it must."""
    choice, offered = body.tool_choice, {tool.function.name for tool in body.tools}
    if isinstance(choice, NamedChoice):
        names, must_call = {choice.function.name}, True
    elif isinstance(choice, AllowedChoice):
        names = {tool.function.name for tool in choice.allowed_tools.tools}
        must_call = choice.allowed_tools.mode == "required"
    else:
        names, must_call = set() if choice == "none" else offered, choice == "required"
    if not names <= offered or (must_call and not names):
        raise RequestError("'tool_choice' asks for a tool that 'tools' lacks.", param="tool_choice")
    return names, must_call
