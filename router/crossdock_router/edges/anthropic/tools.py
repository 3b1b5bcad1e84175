"""The tools of a Messages request as chat's functions."""

from collections.abc import Iterator
from typing import Any

from crossdock_router.edges.anthropic.shapes import Block, Request, Tool
from crossdock_router.edges.anthropic.turns import no_chat_form, required
from crossdock_router.errors import invalid

_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_HOSTED = ("web_search", "web_fetch", "code_execution", "tool_search", "advisor", "mcp_toolset")


def omitted_tools(request: Request) -> list[str]:
    """Returns the kinds of hosted tool that the request offers. No chat engine can run them."""
    return [*dict.fromkeys(filter(None, map(_hosted_kind, request.tools or ())))]


def tool_fields(request: Request) -> dict[str, Any]:
    functions, choice = _functions(request), request.tool_choice
    if choice and choice.type == "tool" and choice.name not in functions:
        if any(tool.name == choice.name and _hosted_kind(tool) for tool in request.tools or ()):
            raise no_chat_form("a forced call of a hosted tool", "tool_choice")
        raise invalid("tool_choice.name must name one of the tools.", "tool_choice.name")
    if not functions:
        if choice and choice.type == "any":
            raise invalid("tool_choice 'any' needs a tool that the caller runs.", "tool_choice")
        return {}
    fields: dict[str, Any] = {"tools": list(functions.values())}
    if choice:
        forced = {"type": "function", "function": {"name": choice.name}}
        fields["tool_choice"] = _CHOICES.get(choice.type, forced)
        if choice.disable_parallel_tool_use:
            fields["parallel_tool_calls"] = False
    return fields


def _functions(request: Request) -> dict[str | None, dict[str, Any]]:
    """Returns the tools on offer at the end of the conversation, by name."""
    tools = [(n, tool) for n, tool in enumerate(request.tools or ()) if not _hosted_kind(tool)]
    known = {tool.name: _function(tool, f"tools[{number}]") for number, tool in tools}
    # Where Anthropic would have searched the deferred tools, the model sees them all.
    defers, choice = "tool_search" not in omitted_tools(request), request.tool_choice
    offered = {tool.name: None for _, tool in tools if not (defers and tool.defer_loading)}
    for block, place in _blocks_of(request):
        change = block.tool
        if block.type == "tool_result":
            offered |= dict.fromkeys(_references_in(block.content))
        elif block.type == "tool_removal" and change:
            offered.pop(change.name, None)
        elif block.type == "tool_addition" and change:
            if change.definition and not _hosted_kind(change.definition):
                known[change.definition.name] = _function(change.definition, f"{place}.tool")
            offered[(change.definition or change).name] = None
    if choice and choice.type == "tool":
        offered[choice.name] = None
    return {name: known[name] for name in offered if name in known}


def _blocks_of(request: Request) -> Iterator[tuple[Block, str]]:
    for turn_number, turn in enumerate(request.messages):
        for number, block in enumerate(() if isinstance(turn.content, str) else turn.content):
            yield block, f"messages[{turn_number}].content[{number}]"


def _references_in(content: Any) -> Iterator[str]:
    for block in content if isinstance(content, list) else ():
        if isinstance(block, dict) and block.get("type") == "tool_reference":
            yield str(block.get("tool_name"))


def _hosted_kind(tool: Tool) -> str | None:
    return next(filter((tool.type or "").startswith, _HOSTED), None)


def _function(tool: Tool, place: str) -> dict[str, Any]:
    if tool.type is not None and tool.type != "custom":
        raise no_chat_form(f"Anthropic's own tool {tool.type[:60]!r}", place)
    function = {
        "name": required(tool.name, f"{place}.name"),
        "description": tool.description,
        "parameters": required(tool.input_schema, f"{place}.input_schema"),
        "strict": tool.strict,
    }
    given = {name: value for name, value in function.items() if value is not None}
    return {"type": "function", "function": given}
