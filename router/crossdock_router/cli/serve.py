"""`crossdock serve`."""

import asyncio
import contextlib
import gc
import resource
import signal
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from crossdock_router import limits
from crossdock_router.cli.options import ADDRESS, DURATION
from crossdock_router.errors import StartupError
from crossdock_router.settings import Settings, default_state_dir, web_origin

_PATH = click.Path(path_type=Path)


def _flag(name: str, text: str, **details: Any) -> Callable[[Any], Any]:
    variable = "CROSSDOCK_" + name.removeprefix("--").replace("-", "_").upper()
    shown = "default" in details and not callable(details["default"])
    return click.option(
        name, envvar=variable, show_envvar=True, show_default=shown, help=text, **details
    )


@click.command()
@_flag("--policy", "The policy file. It reloads when edited.", type=_PATH, required=True)
@_flag("--grpc", "Where gRPC listens.", type=ADDRESS, default="127.0.0.1:50051")
@_flag("--http", "Where HTTP listens.", type=ADDRESS, default="127.0.0.1:8080")
@_flag(
    "--monitor",
    "A port that serves only health, /metrics and /scale, with no key and no TLS.",
    type=ADDRESS,
)
@_flag(
    "--redis",
    "redis://, rediss:// or redis+sentinel://. Without it, the router runs a private Redis.",
    metavar="URL",
)
@_flag(
    "--state-dir",
    "For the private Redis, local blobs and uploads in progress; by default "
    "~/.local/state/crossdock.",
    type=_PATH,
    default=default_state_dir,
)
@_flag("--blobs", "A folder, s3:// or gs://; by default in the state folder.", metavar="DIR_OR_URL")
@_flag("--tls-cert", "A PEM certificate chain, for TLS on both ports.", type=_PATH)
@_flag("--tls-key", "Its PEM key.", type=_PATH)
@_flag("--allow-anonymous", "Listen beyond loopback though there are no tenants.", is_flag=True)
@_flag(
    "--cors-origin",
    "An origin whose pages may call the router from a browser, or *. Repeat it for more.",
    type=web_origin,
    metavar="ORIGIN",
    multiple=True,
)
@_flag(
    "--body-memory",
    "The memory for all request bodies at once, with their copies.",
    type=click.IntRange(min=16),
    metavar="MIB",
    default=limits.BODY_MEMORY_MIB,
)
@_flag("--retention", "How long ended jobs and files are kept.", type=DURATION, default="30d")
@_flag(
    "--drain-delay",
    "After SIGTERM, how long to keep accepting calls while readiness is down.",
    type=DURATION,
    default="0s",
)
@_flag("--drain-timeout", "How long calls may then take to finish.", type=DURATION, default="60s")
@_flag(
    "--log-level",
    "debug also logs every call.",
    type=click.Choice(["debug", "info", "warning", "error"], case_sensitive=False),
    default="info",
)
@_flag(
    "--log-format",
    "auto is text on a terminal and JSON elsewhere.",
    type=click.Choice(["auto", "json", "text"]),
    default="auto",
)
def serve(log_level: str, log_format: str, **options: Any) -> None:
    """Run the router.

    SIGTERM drains it: readiness drops, calls finish and leases go back. Ctrl-C, or a second
    SIGTERM, does not wait for calls.
    """
    import uvloop

    from crossdock_router.telemetry.logs import configure_logs

    configure_logs(log_level, log_format)
    _raise_file_limit()
    _keep_freed_memory()
    try:
        uvloop.run(_run(Settings(log_calls=log_level == "debug", **options)))
    except StartupError as error:
        raise click.ClickException(str(error)) from None


def _raise_file_limit() -> None:
    """A relayed stream takes two file descriptors, and the usual soft limit is 1,024."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with contextlib.suppress(ValueError, OSError):
        wanted = 65536 if hard == resource.RLIM_INFINITY else hard
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _keep_freed_memory() -> None:
    """Raises glibc's mmap threshold (see mallopt(3)), so large bodies reuse pages."""
    bytes(16 * 1024 * 1024)  # glibc then keeps up to twice the size of a block that it has freed


async def _run(settings: Settings) -> None:
    from crossdock_router.app import running_router

    signals: asyncio.Queue[int] = asyncio.Queue()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) is not signal.SIG_IGN:  # nohup
            asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
    async with running_router(settings) as router:
        # What exists by now lives for good, so full collections need not stall calls to scan it.
        gc.freeze()
        gc.set_threshold(20_000, 20, 50)
        if await signals.get() == signal.SIGTERM:
            waits = [asyncio.ensure_future(router.drain()), asyncio.ensure_future(signals.get())]
            await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
            for wait in waits:
                wait.cancel()
