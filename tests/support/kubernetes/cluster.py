"""A cluster as its operator sees it: a shell with kubectl and helm, and the routers' Service."""

import asyncio
import os
import random
import re
import secrets
import subprocess

import yaml

from support.buckets import BUCKET, MockBucket, s3_environment
from support.images import ROOT
from support.kubernetes.control_plane import CORE, NAMESPACE, ControlPlane
from support.kubernetes.network import NODE_ADDRESS, ip
from support.kubernetes.node import Node
from support.stack import Front
from support.waiting import until

CHART = "deploy/helm/crossdock"
RELEASE = "crossdock"
_DEPLOYMENTS = f"/apis/apps/v1/namespaces/{NAMESPACE}/deployments"


class Cluster:
    """A control plane, a node, a Redis and a bucket. It holds one release."""

    def __init__(self, stack, programs):
        self.stack, self.key = stack, secrets.token_hex()
        self.control_plane = ControlPlane(stack, programs)
        self.node = Node(stack, self.control_plane)
        self._programs, self._fronts = programs, {}

    async def start(self):
        await ip("link set lo up", f"address add {NODE_ADDRESS}/32 dev lo")
        options = ("--bind", "127.0.0.1", NODE_ADDRESS, "--protected-mode", "no")
        redis = await self.stack.redis(*options, program=self._programs["redis-server"])
        (home := self.stack.path("home")).mkdir()
        for name in ("helm", "kubectl"):
            (home / name).symlink_to(self._programs[name])
        self._environment = {
            "PATH": f"{home}:{os.environ['PATH']}",
            "HOME": str(home),
            "KUBECONFIG": str(self.control_plane.kubeconfig),
            "REDIS_URL": f"redis://{NODE_ADDRESS}:{redis.port}",
            "CROSSDOCK_API_KEY": self.key,
            "REGISTRY": "team",
            "BLOBS": f"s3://{BUCKET}/crossdock",
        }
        await self.control_plane.start()
        call = self.control_plane.call
        await call("POST", "/api/v1/namespaces", {"metadata": {"name": NAMESPACE}})
        await until(lambda: call("GET", f"{CORE}/configmaps/kube-root-ca.crt"), 60)
        await until(lambda: call("GET", f"{CORE}/serviceaccounts/default"), 60)
        bucket = await MockBucket().start(self.stack, NODE_ADDRESS)
        await self.node.start(s3_environment(bucket.url))
        return self

    async def shell(self, script, stdin=""):
        """Runs in the repository, with the variables that the guide asks its reader to set."""
        child = await asyncio.create_subprocess_exec(
            *("sh", "-euc", script),
            cwd=ROOT,
            env=self._environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        printed = (await child.communicate(stdin.encode()))[0].decode()
        assert child.returncode == 0, printed
        return printed

    async def follow_guide(self):
        blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/kubernetes.md").read_text(), re.S)
        await self.shell(next(block for block in blocks if "helm install" in block))
        await self.rolled_out()

    async def helm(self, verb, values, *flags, chart=CHART):
        """Installs or upgrades the release. The Redis, the key and the blobs are filled in."""
        given = self._environment
        entries = {"CROSSDOCK_REDIS": given["REDIS_URL"], "ADMIN_KEY": self.key}
        values = {"blobs": given["BLOBS"], "secrets": entries} | values
        command = f"helm {verb} {RELEASE} {chart} {' '.join(flags)} --values -"
        await self.shell(command, yaml.safe_dump(values))

    async def rolled_out(self):
        """Waits until each Deployment has only ready pods of its latest template."""

        async def is_done():
            self.node.check()
            await asyncio.sleep(0.2)
            return all(map(_is_rolled_out, (await self.deployments()).values()))

        await until(is_done, 200)

    async def deployments(self):
        """Returns the Deployments by the name of their pool, or "router"."""
        found = (await self.control_plane.call("GET", _DEPLOYMENTS))["items"]
        prefix = rf"{RELEASE}-(pool-)?"
        return {re.sub(prefix, "", each["metadata"]["name"], count=1): each for each in found}

    async def replicas(self, pool):
        return (await self.deployments())[pool]["spec"]["replicas"]

    def fronts(self):
        """Returns the routers to which their Service would send a new connection."""
        return [self.front_of(pod) for pod in self.node.ready("router")]

    @property
    def front(self):
        return random.choice(self.fronts())

    def front_of(self, pod):
        if pod not in self._fronts:
            front = Front(self.stack, None, f"{pod.address}:50051", f"{pod.address}:8080")
            front.client, front.openai = front.client_for(self.key), front.openai_for(self.key)
            self._fronts[pod] = front
        return self._fronts[pod]

    async def routers_use(self, pool, count):
        """Waits until the pool has so many ready pods, and each router uses exactly those."""

        async def agree():
            ready = {f"http://{pod.address}:8000" for pod in self.node.ready(pool)}
            return len(ready) == count and all(
                [await _in_use(front, pool) == ready for front in self.fronts()]
            )

        await until(agree, 90)

    async def problem(self, kind):
        async def found():
            return (await self.problems()).get(kind)

        return await until(found, 60)

    async def problem_ends(self, kind):
        async def is_over():
            return kind not in await self.problems()

        await until(is_over, 60)

    async def problems(self):
        """Returns what any router reports, by kind."""
        await asyncio.sleep(0.1)  # Callers poll this, and the routers need the cores.
        listed = [(await front.admin("ListProblems")).problems for front in self.fronts()]
        return {problem.kind: problem for problems in listed for problem in problems}


async def _in_use(front, pool):
    (found,) = (each for each in await front.client.list_pools() if each.name == pool)
    return {each.url for each in found.endpoints if each.healthy and not each.draining}


def _is_rolled_out(deployment):
    status, counts = deployment["status"], ("replicas", "updatedReplicas", "readyReplicas")
    is_seen = status.get("observedGeneration") == deployment["metadata"]["generation"]
    return is_seen and all(status.get(n, 0) == deployment["spec"]["replicas"] for n in counts)
