"""Outside Python programs for tests, each installed once into its own folder under .tools/."""

import fcntl
import subprocess
import sys
import sysconfig
from importlib.metadata import version
from pathlib import Path

TOOLS = Path(__file__).parents[2] / ".tools"

_REQUIREMENTS = {
    "lm-eval": ["lm-eval[api,hf]==0.4.13"],
    "inspect": ["inspect-ai>=0.3,<0.4"],
    "transformers": ["transformers[serving]"],
    "gguf": ["gguf"],
    "triton": ["triton==3.6.0", "numpy<2.4"],  # Its interpreter fails with later NumPy.
    "agents": ["openai-agents>=0.28,<0.29", "pydantic-ai-slim[openai]>=2.82,<3", "anthropic"],
    "coding-agents": ["claude-agent-sdk==0.2.205", "openai-codex-cli-bin==0.173.0"],
}


def python_tool(name):
    """The Python of an environment that has the tool.

    It also sees this environment's packages. So it runs the same torch and transformers as the
    workers, and pip has no reason to fetch a CUDA build.
    """
    prefix = TOOLS / f"python-{name}"
    python = prefix / "bin" / "python"
    wanted = [*_REQUIREMENTS[name], *(f"{it}=={version(it)}" for it in ("torch", "transformers"))]
    TOOLS.mkdir(exist_ok=True)
    with (TOOLS / f"{prefix.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        complete = prefix / "complete"
        if not complete.exists() or complete.read_text().split() != wanted:
            subprocess.run([sys.executable, "-m", "venv", "--clear", prefix], check=True)
            own = Path(sysconfig.get_path("purelib", "venv", {"base": prefix}))
            (own / "shared.pth").write_text(sysconfig.get_path("purelib"))
            install = [python, "-m", "pip", "install", "--quiet", "--no-compile", *wanted]
            subprocess.run(install, check=True)
            complete.write_text("\n".join(wanted))
    return str(python)
