"""`crossdock worker`."""

import importlib.util
import os
import re
from typing import Any

import click

from crossdock_router.cli.options import ADDRESS
from crossdock_router.settings import Address

_COUNT = click.IntRange(min=1)


def _device(context: click.Context, option: click.Parameter, value: str) -> str:
    if not re.fullmatch(r"auto|cpu|(gpu|cuda|tpu)(:\d+)?", value):
        raise click.BadParameter(f"'{value}' is not auto, cpu, gpu, cuda, tpu or one like gpu:1.")
    return value


@click.command()
@click.option("--framework", type=click.Choice(["torch", "jax"]), required=True)
@click.option("--model", required=True, metavar="NAME", help="A Hugging Face name or a folder.")
@click.option(
    "--device",
    default="auto",
    show_default=True,
    callback=_device,
    help="auto, cpu, gpu (or cuda), tpu, or one of several, as in gpu:1.",
)
@click.option(
    "--dtype",
    type=click.Choice(["auto", "float32", "bfloat16", "float16"]),
    default="auto",
    show_default=True,
    help="auto is float32 on a CPU and 16 bits on an accelerator.",
)
@click.option(
    "--http",
    default="127.0.0.1:8001",
    show_default=True,
    metavar="H:P",
    type=ADDRESS,
    help="Where to listen.",
)
@click.option("--served-name", metavar="NAME", help="The name callers use.  [default: --model]")
@click.option(
    "--max-batch", type=_COUNT, help="Sequences run at once.  [default: 32 on a CPU, else 64]"
)
@click.option(
    "--max-model-len", type=_COUNT, help="Tokens in prompt and answer.  [default: the model's]"
)
@click.option(
    "--step-tokens", type=_COUNT, help="Tokens in one step.  [default: 256 on a CPU, else 2048]"
)
@click.option("--kv-tokens", type=_COUNT, help="Tokens in the KV cache.  [default: by memory]")
@click.option(
    "--static-shapes",
    is_flag=True,
    help="Make torch compile a fixed set of shapes, as it always does on a TPU.",
)
@click.option(
    "--prefix-cache/--no-prefix-cache",
    default=True,
    show_default=True,
    help="Reuse the keys and values of prompt prefixes seen before.",
)
@click.option("--threads", type=_COUNT, help="CPU threads for the model.  [default: all cores]")
def worker(http: Address, **options: Any) -> None:
    """Serve one model with torch or JAX, over OpenAI's HTTP API.

    SIGTERM lets running requests finish. Ctrl-C stops at once.
    """
    _require_extra(options["framework"])
    # Otherwise the JAX worker is told that it cannot run models without torch.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")

    import uvloop

    from crossdock_backends.worker.errors import WorkerError
    from crossdock_backends.worker.serve import serve
    from crossdock_backends.worker.settings import Settings
    from crossdock_router.telemetry.logs import configure_logs

    configure_logs()
    try:
        uvloop.run(serve(Settings(**options), *http))
    except WorkerError as error:
        raise click.ClickException(str(error)) from None


def _require_extra(framework: str) -> None:
    for package in (framework, "transformers", "jinja2"):
        if importlib.util.find_spec(package) is None:
            raise click.ClickException(
                f"The {framework} worker needs {package}, which is not installed. "
                f"In Crossdock's checkout, run: pip install '.[{framework}]'"
            )
