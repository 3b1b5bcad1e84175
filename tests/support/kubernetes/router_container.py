"""The router of this checkout, as a process with a pod's network, root folder and environment."""

import asyncio
import contextlib
import os
import signal
from pathlib import Path
from subprocess import PIPE

from support import images
from support.kubernetes import pod_files
from support.kubernetes.network import NODE_ADDRESS, ip
from support.stack import CROSSDOCK

_HOST = "host"
_INHERITED = ("PYTHONPATH", "JAX_PLATFORMS", "AWS_EC2_METADATA_DISABLED")
# The script says that its namespaces exist, and waits for the node to put a link in them.
_ENTER = f"""
set -e; root=$1 address=$2; shift 2
echo; read _; exec >&2
ip link set lo up; ip link set eth0 up
ip address add $address peer {NODE_ADDRESS} dev eth0
ip route add default via {NODE_ADDRESS}
mount --rbind / "$root/{_HOST}"
exec unshare --root="$root" "$@"
"""


class RouterContainer:
    """Its root has the pod's volumes, and a link to the machine's own for every other path."""

    def __init__(self, api, pod, address, folder, identity):
        self._api, self._pod, self._address = api, pod, address
        self._identity = identity
        (self._spec,) = pod["spec"]["containers"]
        self._root, self.log = folder / "root", folder / "log"
        # The checkout may be in /tmp, so the pod shares the machine's.
        mounts = (each for each in self._spec["volumeMounts"] if each["mountPath"] != "/tmp")
        self._mounts = {each["name"]: Path(each["mountPath"]) for each in mounts}
        self._process = None
        self._make_root()

    async def run(self):
        """Returns when the router has exited. To cancel this is to kill it."""
        await self.sync_volumes()
        environment = {name: os.environ[name] for name in _INHERITED if name in os.environ}
        environment |= images.environment("router") | {"PATH": os.environ["PATH"]}
        environment["HOME"] = "/data"  # A router with no token must not find the user's kubeconfig.
        environment |= self._identity | await pod_files.environment(self._api, self._spec)
        program, *arguments = images.command("router", self._spec["args"])
        assert program == "crossdock" and "command" not in self._spec
        with self.log.open("ab") as log:
            process = await asyncio.create_subprocess_exec(
                *("unshare", "--net", "--mount", "sh", "-c", _ENTER, "sh"),
                *(self._root, self._address, *CROSSDOCK, *arguments),
                stdin=PIPE,
                stdout=PIPE,
                stderr=log,
                env=environment,
            )
        self._process, link = process, f"pod{process.pid}"
        try:
            await process.stdout.readline()
            await ip(
                f"link add name {link} type veth peer name eth0 netns {process.pid}",
                f"address add {NODE_ADDRESS} peer {self._address} dev {link}",
                f"link set {link} up",
            )
            process.stdin.write(b"\n")
            await process.wait()
        finally:
            self.send(signal.SIGKILL)
            await process.wait()

    def send(self, number):
        if self._process:
            with contextlib.suppress(ProcessLookupError):
                self._process.send_signal(number)

    def terminate(self):
        self.send(signal.SIGTERM)

    async def sync_volumes(self):
        """Brings ConfigMaps and Secrets up to date, and issues a new token."""
        for volume in self._pod["spec"]["volumes"]:
            if mount := self._mounts.get(volume["name"]):
                folder = self._inside(mount)
                files = await pod_files.volume_files(self._api, self._pod, volume)
                for name, text in files.items():
                    (folder / "..new").write_text(text)
                    (folder / "..new").replace(folder / name)

    def _inside(self, path):
        return self._root / path.relative_to("/")

    def _make_root(self):
        for path in (Path("/", _HOST), *self._mounts.values()):
            self._inside(path).mkdir(parents=True, exist_ok=True)
        for parent in {parent for path in self._mounts.values() for parent in path.parents}:
            for entry in parent.glob("*"):
                if not os.path.lexists(link := self._inside(entry)):
                    link.symlink_to(f"/{_HOST}{entry}")
