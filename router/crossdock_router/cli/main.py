"""The `crossdock` command. A command's module is imported only when that command runs."""

import importlib
import os
import signal
import sys

import click

_COMMANDS = {
    "demo": "Start Redis, both workers and the router, and run chat beside an eval job.",
    "serve": "Run the router.",
    "worker": "Serve one model with torch or JAX.",
    "chat": "Stream one answer over gRPC.",
    "batch": "Submit and manage batch jobs.",
    "problems": "List what is wrong now, with causes and next steps.",
    "pools": "Show the fleet, or drain a pool.",
    "calls": "Look up recent calls, or export them as a trace.",
    "runs": "List recent runs of agents, or the calls of one.",
    "report": "Show tokens, time and dollars.",
    "policy": "Write, check, preview, apply and undo the policy.",
    "simulate": "Find the cheapest fleet of GPUs and TPUs, or replay traces through a policy.",
    "advise": "Say what to reserve and what to rent, from the router's own history.",
    "parity": "Compare the answers of two pools.",
}


class _LazyCommands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        module = importlib.import_module(f"crossdock_router.cli.{cmd_name}")
        if hasattr(module, "__path__"):  # a large command has a folder
            module = importlib.import_module(f"{module.__name__}.commands")
        command: click.Command = getattr(module, cmd_name)
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(_COMMANDS.items()))


@click.group(cls=_LazyCommands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="crossdock")
def crossdock() -> None:
    """Route LLM requests across GPUs and TPUs: chat at once, batch work at least cost."""


def main() -> None:
    # gRPC's core logs routine events to standard error, which would bury our own messages.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    try:
        sys.exit(crossdock.main(prog_name="crossdock", standalone_mode=False))
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    except (click.Abort, KeyboardInterrupt):
        sys.exit(128 + signal.SIGINT)
