"""The cluster's one node. It stands in for the scheduler, and runs the pods that it binds."""

import asyncio
import math
import traceback

from support.kubernetes.control_plane import CORE
from support.kubernetes.engine_container import EngineContainer, EngineSpeed
from support.kubernetes.network import pod_addresses
from support.kubernetes.pod import Pod, component_of
from support.kubernetes.router_container import RouterContainer

GPU, TPU = "nvidia.com/gpu", "google.com/tpu"
_NAME = "node"


class Node:
    """It ignores selectors, taints and every resource but chips."""

    def __init__(self, stack, api):
        self.pods: list[Pod] = []
        """Every pod that has been bound, oldest first."""
        self.loads: list[str] = []
        """The model of each engine that has begun to load."""
        self.speed = EngineSpeed()
        self._stack, self._api = stack, api
        self._chips = {GPU: math.inf, TPU: math.inf}
        self._max_pods = {}
        self._manifests, self._addresses = {}, pod_addresses()
        self._tasks, self._news = [], asyncio.Event()

    async def start(self, identity):
        """Routers get the variables `identity`, as a cloud's workload identity would add."""
        self._identity = identity
        await self._api.call("POST", "/api/v1/nodes", {"metadata": {"name": _NAME}})
        self._stack.cleanup.push_async_callback(self._stop)
        for work in (self._follow_pods(), self._follow_config_maps(), self._schedule()):
            self._tasks.append(asyncio.create_task(work))

    def ready(self, component):
        """Returns the ready pods of a pool, or of "router", that are not terminating."""
        return [pod for pod in self.present(component) if pod.is_ready and not pod.is_terminating]

    def present(self, component):
        return [pod for pod in self.history(component) if not pod.is_gone]

    def history(self, component):
        return [pod for pod in self.pods if pod.component == component]

    def set_chips(self, resource, count):
        """Pods that find too few chips free are unschedulable. No running pod is removed."""
        self._chips[resource] = count
        self._news.set()

    def limit_pods(self, pool, count):
        """Does the same for one pool, as a shortage of spot machines does. `math.inf` ends it."""
        self._max_pods[pool] = count
        self._news.set()

    async def reclaim(self, pod, notice_seconds):
        """Takes an engine's machine away. With no notice, its pod stays Ready until `forget`."""
        if notice_seconds:
            await self.delete(pod, notice_seconds)
        else:
            await pod.lose()

    async def forget(self, pod):
        """Removes the pod of a lost machine, as Kubernetes does once it finds the node gone."""
        await self.delete(pod, 0)

    async def delete(self, pod, grace_seconds=None):
        await self._api.call(
            "DELETE", f"{CORE}/pods/{pod.name}", {"gracePeriodSeconds": grace_seconds}
        )

    async def sync_volumes(self):
        for pod in self.present("router"):
            if pod.container:
                await pod.container.sync_volumes()

    def check(self):
        """Raises any error of the node's own, or an unhandled one of a router's."""
        for task in self._tasks:
            if task.done():
                task.result()
        for pod in self.history("router"):
            crashes = [line for line in _log_of(pod).splitlines() if "Traceback" in line]
            assert not crashes, crashes[0].replace("\\n", "\n")

    def describe(self):
        errors = [task.exception() for task in self._tasks if task.done()]
        lines = [line for error in errors if error for line in traceback.format_exception(error)]
        lines += [f"{pod}\n" for pod in self.pods if not pod.is_gone]
        lines += [f"--- {pod.name}\n{_log_of(pod)[-1500:]}" for pod in self.present("router")]
        return "".join(lines)

    async def _stop(self):
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _follow_pods(self):
        async for manifests in self._api.follow(f"{CORE}/pods"):
            self._manifests = manifests
            for pod in self.pods:
                if pod.name not in self._manifests:
                    pod.terminate(0)
                elif "deletionTimestamp" in (metadata := self._manifests[pod.name]["metadata"]):
                    pod.terminate(metadata["deletionGracePeriodSeconds"])
            self._news.set()

    async def _follow_config_maps(self):
        versions = None
        async for found in self._api.follow(f"{CORE}/configmaps"):
            before, versions = versions, [m["metadata"]["resourceVersion"] for m in found.values()]
            if versions != before:
                await self.sync_volumes()

    async def _schedule(self):
        while await self._news.wait():
            self._news.clear()
            bound = {pod.name for pod in self.pods}
            for name, manifest in list(self._manifests.items()):
                if name in bound or "deletionTimestamp" in manifest["metadata"]:
                    continue
                if not (lack := self._lack_for(manifest)):
                    await self._bind(manifest)
                elif not manifest["status"].get("conditions"):
                    condition = {"type": "PodScheduled", "status": "False"}
                    condition["reason"] = "Unschedulable"
                    condition["message"] = f"0/1 nodes are available: 1 {lack}."
                    change = {"status": {"conditions": [condition]}}
                    await self._api.call("PATCH", f"{CORE}/pods/{name}/status", change)

    def _lack_for(self, manifest):
        holders = [pod.manifest for pod in self.pods if not pod.is_gone]
        for resource, count in self._chips.items():
            wanted = _chips_of(manifest, resource)
            if wanted and wanted + sum(_chips_of(each, resource) for each in holders) > count:
                return f"Insufficient {resource}"
        pool = component_of(manifest)
        if len(self.present(pool)) >= self._max_pods.get(pool, math.inf):
            return "node(s) didn't match Pod's node affinity/selector"
        return None

    async def _bind(self, manifest):
        name = manifest["metadata"]["name"]
        binding = {"metadata": {"name": name}, "target": {"kind": "Node", "name": _NAME}}
        if await self._api.call("POST", f"{CORE}/pods/{name}/binding", binding):
            address = next(self._addresses)
            pod = Pod(self._api, self._stack.session, manifest, address, self._new_container)
            self.pods.append(pod)
            self._tasks.append(task := asyncio.create_task(pod.run()))
            task.add_done_callback(lambda _: self._news.set())

    def _new_container(self, pod):
        if pod.component == "router":
            folder = self._stack.folder / pod.name
            return RouterContainer(self._api, pod.manifest, pod.address, folder, self._identity)
        (spec,) = pod.manifest["spec"]["containers"]
        container = EngineContainer(spec, pod.address, self.speed)
        self.loads.append(container.model)
        return container


def _chips_of(manifest, resource):
    (container,) = manifest["spec"]["containers"]
    return int(container["resources"].get("limits", {}).get(resource, 0))


def _log_of(pod):
    return pod.container.log.read_text() if pod.container and pod.container.log.exists() else ""
