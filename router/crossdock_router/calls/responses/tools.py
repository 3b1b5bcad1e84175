"""The tools of a Responses request as chat's functions, and their calls in both directions."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from crossdock_router import limits
from crossdock_router.calls.bodies import check_count
from crossdock_router.calls.responses.fields import (
    Json,
    field,
    input_items,
    no_chat_form,
    objects,
)

CALL_TYPES = {
    "function": "function_call",
    "custom": "custom_tool_call",
    "tool_search": "tool_search_call",
}
"""The type of item that calls each kind of tool which the caller runs."""
_HOSTED = (
    *("web_search", "file_search", "code_interpreter", "image_generation", "mcp", "clock"),
    *("tool_search", "programmatic_tool_calling"),
)
_BRING_TOOLS = ("tool_search_output", "additional_tools")


class Tool(NamedTuple):
    """A tool that the caller runs."""

    kind: str
    name: str
    namespace: str
    spec: Json

    @property
    def chat_name(self) -> str:
        return _flat(self.namespace, self.name)

    def as_function(self) -> Json:
        function = {key: self.spec.get(key) for key in ("description", "parameters", "strict")}
        if self.kind == "custom":
            # Chat can only call functions, so the tool's text is a function's one argument.
            text: Json = {"type": "string", "description": "The tool's input, as plain text."}
            form = self.spec.get("format")
            if isinstance(form, dict) and form.get("type") == "grammar":
                grammar = f"{form.get('syntax')} grammar:\n{form.get('definition')}"
                text["description"] += f" It must match this {grammar}"
            shape = {"type": "object", "properties": {"input": text}, "required": ["input"]}
            function["parameters"] = shape
        given = {key: value for key, value in function.items() if value is not None}
        return {"type": "function", "function": {"name": self.chat_name, **given}}

    def call_item(self) -> Json:
        """Returns the fields that name this tool in an item of the output."""
        if self.kind == "tool_search":
            return {"type": CALL_TYPES[self.kind], "execution": "client"}
        namespace = {"namespace": self.namespace} if self.namespace else {}
        return {"type": CALL_TYPES[self.kind], "name": self.name, **namespace}

    def call_input(self, arguments: str) -> Json:
        """Returns the fields of that item which hold what the model wrote."""
        if self.kind == "function":
            return {"arguments": arguments}
        given: Json = {}
        with contextlib.suppress(ValueError, RecursionError):
            given = msgspec.json.decode(arguments, type=Json)
        if self.kind == "tool_search":
            return {"arguments": given}
        # Anything else goes to the tool as it is, and the tool's error shows the model its mistake.
        return {"input": given["input"] if isinstance(given.get("input"), str) else arguments}


class Toolbox:
    """The tools that the model is offered, with those that a search has found since."""

    def __init__(self, request: Json) -> None:
        self._request = request
        self.omitted: dict[str, str] = {}
        """The types of hosted tools, which no chat engine can run, each with its place."""
        declared = list(self._read(request, "", ""))
        # Where the server would have searched the deferred tools, the model sees them all.
        defers = "tool_search" not in self.omitted
        tools = [tool for tool in declared if not (defers and tool.spec.get("defer_loading"))]
        for number, item in enumerate(input_items(request)):
            if item.get("type") in _BRING_TOOLS:
                tools += self._read(item, f"input[{number}]", "")
        self._tools = {tool.chat_name: tool for tool in tools}
        check_count("tools", len(self._tools), limits.TOOLS)

    def called(self, chat_name: str) -> Tool:
        """A name that the model has made up is a function's, for the caller to refuse."""
        return self._tools.get(chat_name) or Tool("function", chat_name, "", {})

    def names_in(self, item: Json, place: str) -> list[str]:
        return [tool.chat_name for tool in self._read(item, place, "")]

    def chat_fields(self) -> Json:
        tools, choice = list(self._tools.values()), self._request.get("tool_choice")
        if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
            allowed = objects(choice, "tools", "tool_choice")
            names = {each.get("name") for each in allowed if isinstance(each.get("name"), str)}
            tools = [tool for tool in tools if {tool.name, tool.namespace} & names]
            choice = choice.get("mode")
        elif isinstance(choice, dict) and choice.get("type") in ("function", "custom"):
            choice = {"type": "function", "function": {"name": _name_in(choice, "tool_choice")}}
        elif isinstance(choice, dict):
            raise no_chat_form(f"The choice {str(choice.get('type'))[:60]!r}", "tool_choice")
        if not tools:
            if choice == "required" and self.omitted:
                raise no_chat_form("A required call of a hosted tool", "tool_choice")
            return {}
        fields = {
            "tools": [tool.as_function() for tool in tools],
            "tool_choice": choice,
            "parallel_tool_calls": self._request.get("parallel_tool_calls"),
        }
        return {name: value for name, value in fields.items() if value is not None}

    def _read(self, holder: Json, within: str, namespace: str) -> Iterator[Tool]:
        for number, spec in enumerate(objects(holder, "tools", within, [])):
            place, kind = f"{within}.tools[{number}]".lstrip("."), str(spec.get("type"))
            if kind in ("function", "custom"):
                yield Tool(kind, field(spec, "name", str, place), namespace, spec)
            elif kind == "namespace" and not namespace:
                yield from self._read(spec, place, field(spec, "name", str, place))
            elif kind == "tool_search" and spec.get("execution") == "client":
                yield Tool(kind, kind, "", spec)
            elif hosted := next(filter(kind.startswith, _HOSTED), None):
                self.omitted.setdefault(hosted, place)
            else:
                raise no_chat_form(f"The tool {kind[:60]!r}", place)


def chat_call(item: Json, place: str) -> Json:
    """Returns an earlier turn's call of any kind of tool as a call of its function."""
    if item["type"] == "tool_search_call":
        name, given = "tool_search", item.get("arguments") or {}
    elif item["type"] == "custom_tool_call":
        name, given = _name_in(item, place), {"input": field(item, "input", str, place)}
    else:
        name, given = _name_in(item, place), field(item, "arguments", str, place)
    arguments = given if isinstance(given, str) else msgspec.json.encode(given).decode()
    function = {"name": name, "arguments": arguments}
    return {"id": field(item, "call_id", str, place), "type": "function", "function": function}


def _name_in(holder: Json, place: str) -> str:
    return _flat(field(holder, "namespace", str, place, ""), field(holder, "name", str, place))


def _flat(namespace: str, name: str) -> str:
    """vLLM's own Responses route uses the same form."""
    return f"{namespace}__{name}" if namespace else name
