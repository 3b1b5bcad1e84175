"""What programs can depend on, as statements. A change that breaks one removes a statement."""

import inspect
import re
import typing
from pathlib import Path

import click

import crossdock
from crossdock_policies import plugins
from crossdock_policies.policy.load import json_schema
from crossdock_router.cli.main import crossdock as main

ROOT = Path(__file__).parents[2]


def documented(kind, statements):
    """Returns the statements about names that users are shown.

    `--help` shows every command and option, and the JSON schema shows every policy key.
    """
    pages = [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]
    text = " ".join(page.read_text() for page in pages if page.name != "architecture.md")
    words = set(re.findall(r"\w+", text.replace("-", "_"))) | set(re.findall(r"\w+", text))

    def is_shown(statement):
        if kind == "python_api":
            names = re.findall(r"\w+", statement.split()[0])
            return [name for name in names if not name.startswith("__")][-1] in words
        return kind != "http_routes" or re.split(r"/?\(", statement.split()[1])[0] in text

    return set(filter(is_shown, statements))


def command_line(command=main, path="crossdock"):
    # A new required parameter would break old scripts, so the whole set is one statement.
    yield f"{path} requires {[p.name for p in command.params if p.required]}"
    arguments = [p for p in command.params if isinstance(p, click.Argument)]
    for position, argument in enumerate(arguments):
        yield f"{path} argument {position}: {argument.name}"
    for option in (p for p in command.params if isinstance(p, click.Option) and not p.hidden):
        for flag in option.opts + option.secondary_opts:
            yield f"{path} {flag}{'' if option.is_flag else ' ' + option.type.name.upper()}"
            yield from (f"{path} {flag}={c}" for c in getattr(option.type, "choices", ()))
            if option.envvar:
                yield f"{path} {flag} from {option.envvar}"
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            yield from command_line(command.get_command(context, name), f"{path} {name}")


def policy_file():
    schema = json_schema()

    def walk(node, path):
        if "$ref" in node:
            yield from walk(schema["$defs"][node["$ref"].rpartition("/")[2]], path)
        for key in ("type", "const", "default", "pattern", "minimum", "maximum"):
            if key in node:
                yield f"{path} {key} {node[key]!r}"
        yield from (f"{path} accepts {value!r}" for value in node.get("enum", ()))
        if "properties" in node:
            yield f"{path} requires {sorted(node.get('required', ()))}"
        for name, inner in node.get("properties", {}).items():
            yield from walk(inner, f"{path}.{name}")
        for inner in node.get("anyOf", ()):
            yield from walk(inner, path)
        members = [node.get("items"), node.get("additionalProperties")]
        for inner in [*members, *node.get("patternProperties", {}).values()]:
            if isinstance(inner, dict):
                yield from walk(inner, f"{path}.*")

    return walk(schema, "policy")


def python_api():
    exported = [(crossdock, name) for name in crossdock.__all__]
    exported += [
        (plugins, name)
        for name, value in vars(plugins).items()
        if inspect.isclass(value) and value.__module__ == plugins.__name__ and name[0] != "_"
    ]
    for module, name in exported:
        value, path = getattr(module, name), f"{module.__name__}.{name}"
        yield path
        if not inspect.isclass(value) or hasattr(value, "DESCRIPTOR"):  # buf guards messages
            continue
        if typing.is_typeddict(value):
            yield from (f"{path}[{key}]" for key in value.__annotations__)
            continue
        for member, inner in vars(value).items():
            if getattr(inner, "__module__", "") == "typing":  # what Protocol adds
                continue
            if member[0] != "_" or member in ("__init__", "__enter__", "__aenter__"):
                yield f"{path}.{member}"
                if inspect.isfunction(inner):
                    yield from _signature(inner, f"{path}.{member}")


def _signature(function, path):
    parameters = list(inspect.signature(function).parameters.values())
    required = [p.name for p in parameters if p.default is p.empty and "VAR" not in p.kind.name]
    yield f"{path} {'async, ' if inspect.iscoroutinefunction(function) else ''}requires {required}"
    for position, p in enumerate(parameters):
        place = position if p.kind is p.POSITIONAL_OR_KEYWORD else p.kind.description
        yield f"{path} {place}: {p.name}" + ("" if p.default is p.empty else f"={p.default!r}")


def http_routes(router):
    routes = router.http.handler.__self__
    for path, methods in [*routes._exact.items(), *routes._patterns.items()]:
        for method, route in methods.items():
            yield f"{method} {getattr(path, 'pattern', path)} for {route.audience}"
