"""Follows deploy/Dockerfile without a container engine, with a folder as the image's root."""

import json
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]
_IMAGE_PATHS = re.compile(r"(?<![\w./])/(opt/crossdock|src|data|etc/crossdock|secrets)\b")


def steps(target):
    """The instructions of a target and of the stages that it builds on."""
    stages, current = {}, []
    for line in (ROOT / "deploy" / "Dockerfile").read_text().replace("\\\n", "").splitlines():
        word, _, rest = line.partition(" ")
        if word == "FROM":
            parent, _, name = rest.split()
            current = stages[name] = list(stages.get(parent, []))
        elif word and word != "#":
            current.append((word, rest))
    return stages[target]


def setting(target, word, default=None):
    return dict(steps(target)).get(word, default)


def command(target, arguments=None):
    entrypoint, usual = (json.loads(setting(target, w, "[]")) for w in ("ENTRYPOINT", "CMD"))
    return entrypoint + (usual if arguments is None else arguments)


def environment(target):
    pairs = (pair for word, rest in steps(target) if word == "ENV" for pair in shlex.split(rest))
    return dict(pair.split("=", 1) for pair in pairs)


class Image:
    def __init__(self, target, root):
        self.target, self.root = target, root
        self.environment = {"PATH": os.environ["PATH"]}
        self._folder = root

    def inside(self, text):
        return _IMAGE_PATHS.sub(lambda path: f"{self.root}{path[0]}", text)

    def run(self, script):
        environment = os.environ | self.environment
        subprocess.run(["sh", "-ec", script], cwd=self._folder, env=environment, check=True)

    def build(self):
        self.root.mkdir()
        for word, rest in steps(self.target):
            rest = self.inside(rest)
            if word in ("ENV", "ARG"):
                pairs = shlex.split(rest.replace("$PATH", self.environment["PATH"]))
                self.environment |= dict(pair.split("=", 1) for pair in pairs)
            elif word == "WORKDIR":
                self._folder = Path(rest)
                self._folder.mkdir()
            elif word == "COPY":
                self._copy(*rest.split())
            # Those two would change this machine.
            elif word == "RUN" and not rest.startswith(("useradd", "apt-get")):
                self.run(rest)
        return self

    def _copy(self, source, destination):
        folder = self._folder / destination
        folder.mkdir(exist_ok=True)
        allowed = re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
        for name in allowed if source == "." else [source]:
            assert Path(name).parts[0] in allowed
            if (ROOT / name).is_dir():
                shutil.copytree(ROOT / name, folder / name, dirs_exist_ok=True)
            else:
                shutil.copy(ROOT / name, folder)
