"""Builds and runs deploy/Dockerfile with buildah, which needs no daemon and, here, no registry."""

import subprocess

from support.images import ROOT

_CERTIFICATES = "/etc/ssl/certs"
_DEBIAN = ROOT / ".tools" / "debian"


def _debian():
    """Debian with Python 3.11, to stand in for python:3.11-slim. It is made once."""
    if not _DEBIAN.exists():
        partial = _DEBIAN.with_suffix(".partial")
        options = ["--variant=minbase", "--include=python3-venv,ca-certificates"]
        subprocess.run(["debootstrap", *options, "bookworm", partial], check=True)
        partial.rename(_DEBIAN)
    return _DEBIAN


class Buildah:
    def __init__(self, folder):
        self.folder = folder
        stores = [f"--root={folder}/images", f"--runroot={folder}/run", "--storage-driver=vfs"]
        self._program = ["buildah", *stores]

    def __call__(self, *words):
        done = subprocess.run([*self._program, *words], stdout=subprocess.PIPE, text=True)
        assert done.returncode == 0, done.stdout
        return done.stdout.strip()

    def build(self, target):
        """Returns a container of the target's image."""
        base = self("from", "scratch")
        self("add", base, _debian(), "/")
        # The build trusts whom this machine trusts, as it must behind a company's proxy.
        trust = f"--env=PIP_CERT={_CERTIFICATES}/ca-certificates.crt"
        self("config", "--env=PATH=/usr/sbin:/usr/bin", trust, base)
        self("commit", "--rm", base, "base")
        self(
            *("build", "--isolation=chroot", "--pull-never", "--build-arg=BASE=localhost/base"),
            f"--volume={_CERTIFICATES}:{_CERTIFICATES}:ro",
            *(f"--file={ROOT}/deploy/Dockerfile", f"--target={target}", f"--tag={target}", ROOT),
        )
        return self("from", "--pull-never", f"localhost/{target}")

    def command(self, container, words):
        """What runs `words` in the container, as its user and with its variables."""
        return [*self._program, "run", "--isolation=chroot", container, "--", *words]
