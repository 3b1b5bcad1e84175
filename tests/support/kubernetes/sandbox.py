"""Runs functions beside a cluster, in a child process that has namespaces of its own.

The child has its own users, network, mounts and process ids. So no packet reaches the machine's
network, and every process of the cluster ends when the child does.
"""

import asyncio
import contextlib
import inspect
import json
import os
import runpy
import subprocess
import sys
import traceback
from pathlib import Path

import uvloop

from crossdock_router.store.embedded import redis_server
from support.kubernetes.cluster import Cluster
from support.real_engines import temporary_stack
from support.tools import tool

_PRIVATE = ("--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child")
_PACKAGES = {
    "etcd": "etcd",
    "kube-apiserver": "kubernetes-server",
    "kube-controller-manager": "kubernetes-server",
    "kubectl": "kubernetes-client",
    "helm": "kubernetes-helm",
}
_CALL_SECONDS = 270  # This is under pytest's timeout, so that a failure says where it waited.


class Sandbox:
    """One cluster, which lasts from call to call."""

    def __enter__(self):
        programs = json.dumps(uvloop.run(_fetch_programs()))
        replies, write_end = os.pipe()
        self._child = subprocess.Popen(
            ["unshare", *_PRIVATE, sys.executable, "-m", __name__, programs, str(write_end)],
            cwd=Path(__file__).parents[2],
            stdin=subprocess.PIPE,
            pass_fds=[write_end],
            text=True,
        )
        os.close(write_end)
        self._replies = os.fdopen(replies)
        return self

    def __exit__(self, *exception):
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._child.communicate(timeout=30)
        self._child.kill()
        self._child.wait()
        self._replies.close()

    def run(self, function, *arguments):
        """Returns `await function(cluster, *arguments)`. Arguments and result travel as JSON."""
        call = [inspect.getfile(function), function.__name__, arguments]
        print(json.dumps(call), file=self._child.stdin, flush=True)
        try:
            reply = self._replies.readline()
        except BaseException:
            self._child.kill()  # Its late reply would be taken for that of the next call.
            raise
        assert reply, "The cluster's process has ended."
        result, failure = json.loads(reply)
        if failure:
            raise AssertionError(failure)
        return result


def in_cluster(function):
    """Makes a test of `async def test(cluster)`. It runs in the fixture `sandbox`."""

    def test(sandbox):
        sandbox.run(function)

    test.inside, test.__doc__ = function, function.__doc__
    return test


async def _fetch_programs():
    found = {name: await tool(name, package) for name, package in _PACKAGES.items()}
    return found | {"redis-server": await redis_server()}


def _describe(error):
    """Pytest cannot explain the child's assertions, so the last frame shows its variables."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    variables = (f"  {name} = {value!r:.600}\n" for name, value in frame.f_locals.items())
    return "".join([*traceback.format_exception(error), *variables])


async def _serve(programs, replies):
    async with temporary_stack() as stack:
        cluster = await Cluster(stack, programs).start()
        while line := await asyncio.to_thread(sys.stdin.readline):
            path, name, arguments = json.loads(line)
            try:
                function = runpy.run_path(path)[name]
                async with asyncio.timeout(_CALL_SECONDS):
                    result = await getattr(function, "inside", function)(cluster, *arguments)
                cluster.node.check()
                reply = result, None
            except Exception as error:
                reply = None, _describe(error) + cluster.node.describe()
            print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    uvloop.run(_serve(json.loads(sys.argv[1]), os.fdopen(int(sys.argv[2]), "w")))
