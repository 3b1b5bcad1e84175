"""The kubelet's part in one pod's life: its probes, status, preStop hook and grace period."""

import asyncio
import contextlib
import time

import aiohttp

from support.kubernetes.control_plane import CORE

# Probes come sooner than the chart asks, to keep tests short. A pod may fail them for as long.
_STARTING_PROBE_SECONDS, _PROBE_SECONDS = 0.2, 1.0


def component_of(manifest):
    """Returns "router", or the name of the pod's pool."""
    return manifest["metadata"]["labels"]["app.kubernetes.io/component"].removeprefix("pool-")


class Pod:
    """A pod that is bound to the node. It stays as a record once it has gone."""

    def __init__(self, api, session, manifest, address, new_container):
        self.manifest, self.address = manifest, address
        self.name, self.component = manifest["metadata"]["name"], component_of(manifest)
        self.container = None
        self.starts = 0
        self.ready_at = None
        """When the API server was first told that the pod is ready."""
        self.work_at_removal = None
        """The requests that its engine was answering when the pod was deleted or lost."""
        self.is_ready = self.is_terminating = self.is_gone = False
        self._api, self._session, self._new_container = api, session, new_container
        (self._spec,) = manifest["spec"]["containers"]
        self._path = f"{CORE}/pods/{self.name}"
        self._grace_seconds = asyncio.get_running_loop().create_future()
        self._is_lost = False

    def __repr__(self):
        states = [name for name in ("ready", "terminating", "gone") if getattr(self, f"is_{name}")]
        return f"<{self.name} {self.address} {' '.join(states)}, {self.starts} starts>"

    @property
    def engine(self):
        return getattr(self.container, "engine", None)

    def terminate(self, grace_seconds):
        if not self.is_terminating:
            self.is_terminating = True
            self.work_at_removal = len(self.engine.work) if self.engine else 0
            self._grace_seconds.set_result(grace_seconds)

    async def lose(self):
        """The machine of an engine goes silent. Kubernetes knows nothing until it is deleted."""
        await self.container.disconnect()
        self._is_lost = True
        self.terminate(0)

    async def run(self):
        while not self.is_terminating:
            await self._run_container()
            if self._is_lost:
                break
            await self._report(False)
            await asyncio.wait([self._grace_seconds], timeout=1)
        else:
            await self._api.call("DELETE", self._path, {"gracePeriodSeconds": 0})
        self.is_gone, self.is_ready = True, False

    async def _run_container(self):
        self.container = self._new_container(self)
        self.starts += 1
        async with asyncio.TaskGroup() as tasks:
            running = tasks.create_task(self.container.run())
            probing = tasks.create_task(self._probe_while_alive())
            ends = [running, probing, self._grace_seconds]
            await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
            if self.is_terminating:
                stopping = tasks.create_task(self._stop_container())
                await asyncio.wait([running], timeout=self._grace_seconds.result())
                stopping.cancel()
            probing.cancel()
            running.cancel()

    async def _stop_container(self):
        match self._spec.get("lifecycle", {}).get("preStop"):
            case {"exec": {"command": ["sleep", seconds]}} | {"sleep": {"seconds": seconds}}:
                await asyncio.sleep(float(seconds))
            case hook if hook:
                raise NotImplementedError(hook)
        self.container.terminate()

    async def _probe_while_alive(self):
        await self._report(False)
        passed_at = dict.fromkeys(("startup", "readiness", "liveness"), time.monotonic())

        async def verdict(kind):
            """Returns True for a pass, False once the failures are too many, and else None."""
            probe = self._spec.get(f"{kind}Probe")
            if probe is None or await self._passes(probe):
                passed_at[kind] = time.monotonic()
                return True
            allowed = probe["periodSeconds"] * probe["failureThreshold"]
            return None if time.monotonic() - passed_at[kind] < allowed else False

        while (has_started := await verdict("startup")) is None:
            await asyncio.sleep(_STARTING_PROBE_SECONDS)
        while has_started and await verdict("liveness") is not False:
            if (is_ready := await verdict("readiness")) not in (None, self.is_ready):
                await self._report(is_ready)
            await asyncio.sleep(_PROBE_SECONDS if self.is_ready else _STARTING_PROBE_SECONDS)

    async def _passes(self, probe):
        get, ports = probe["httpGet"], {p["name"]: p["containerPort"] for p in self._spec["ports"]}
        url = f"{get['scheme']}://{self.address}:{ports.get(get['port'], get['port'])}{get['path']}"
        with contextlib.suppress(aiohttp.ClientError, TimeoutError):
            async with (
                asyncio.timeout(probe["timeoutSeconds"]),
                self._session.get(url, ssl=False, headers={"connection": "close"}) as reply,
            ):
                return reply.ok
        return False

    async def _report(self, is_ready):
        conditions = [{"type": t, "status": str(is_ready)} for t in ("ContainersReady", "Ready")]
        status = {"phase": "Running", "conditions": conditions}
        status |= {"podIP": self.address, "podIPs": [{"ip": self.address}]}
        if is_ready:
            self.ready_at = self.ready_at or time.monotonic()
        await self._api.call("PATCH", f"{self._path}/status", {"status": status})
        self.is_ready = is_ready
