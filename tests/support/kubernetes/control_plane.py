"""etcd, the API server and the controller manager, and an administrator's calls to them."""

import asyncio
import contextlib
import json
import secrets

import aiohttp
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from support.certificates import Certificates
from support.kubernetes.network import NODE_ADDRESS
from support.stack import Process
from support.waiting import until

PORT = 6443
NAMESPACE = "ml"
CORE = f"/api/v1/namespaces/{NAMESPACE}"
_URL = f"https://{NODE_ADDRESS}:{PORT}"
# No kubelet reports on the node, so these two would evict its pods.
_CONTROLLERS = "*,-node-lifecycle-controller,-pod-garbage-collector-controller"


class ControlPlane:
    """`stop` and `start` are an outage. What etcd holds outlasts it."""

    def __init__(self, stack, programs):
        self._stack, self._token = stack, secrets.token_hex()
        (folder := stack.path("control-plane")).mkdir()
        self.certificates = certificates = Certificates(folder, NODE_ADDRESS)
        self.kubeconfig, self._signing_key = folder / "kubeconfig", folder / "signing.pem"
        self._write_kubeconfig()
        self.revoke_tokens()
        (folder / "users.csv").write_text(f"{self._token},admin,admin,system:masters\n")

        def process(name, flags):
            command = [programs[name], *(f"--{flag}={value}" for flag, value in flags.items())]
            child = Process(command, folder / f"{name}.log")
            stack.cleanup.callback(lambda: child.process and child.kill())
            return child

        self._etcd = process("etcd", {"data-dir": folder / "etcd", "unsafe-no-fsync": "true"})
        self.api_server = process(
            "kube-apiserver",
            {
                "etcd-servers": "http://127.0.0.1:2379",
                "advertise-address": NODE_ADDRESS,
                "secure-port": PORT,
                "tls-cert-file": certificates.cert,
                "tls-private-key-file": certificates.key,
                "authorization-mode": "RBAC",
                "token-auth-file": folder / "users.csv",
                "service-account-issuer": _URL,
                "service-account-key-file": self._signing_key,
                "service-account-signing-key-file": self._signing_key,
                "service-cluster-ip-range": "10.96.0.0/16",
            },
        )
        self._controllers = process(
            "kube-controller-manager",
            {
                "kubeconfig": self.kubeconfig,
                "controllers": _CONTROLLERS,
                "root-ca-file": certificates.ca,
                "leader-elect": "false",
                "secure-port": 0,
            },
        )

    async def start(self):
        async def is_ready():
            await asyncio.sleep(0.2)
            assert self.api_server.alive, self.api_server.log.read_text()[-3000:]
            with contextlib.suppress(aiohttp.ClientError):
                async with self._request("GET", "/readyz") as reply:
                    return reply.ok
            return False

        if not self._etcd.process:
            self._etcd.spawn()
        self.api_server.spawn()
        await until(is_ready, 120)
        self._controllers.spawn()

    def stop(self):
        # Controllers that outlive the API server back off for up to a minute.
        self._controllers.kill()
        self.api_server.kill()

    def revoke_tokens(self):
        """From its next start, the API server refuses every token that a pod has now."""
        key = ec.generate_private_key(ec.SECP256R1())
        form = serialization.Encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL
        self._signing_key.write_bytes(key.private_bytes(*form, serialization.NoEncryption()))

    async def call(self, method, path, body=None):
        """Returns the reply, or None if there is no such object. It waits through an outage."""
        kind = "strategic-merge-patch+json" if method == "PATCH" else "json"
        while True:
            with contextlib.suppress(aiohttp.ClientError):
                async with self._request(method, path, body, kind) as reply:
                    # An API server that is still starting can refuse any call.
                    if reply.status not in (429, 500, 503):
                        assert reply.ok or reply.status == 404, await reply.text()
                        return await reply.json() if reply.ok else None
            await asyncio.sleep(0.2)

    async def follow(self, path):
        """Yields all the objects at a path, by name, whenever one of them changes."""
        while True:
            listing = await self.call("GET", path)
            objects = {each["metadata"]["name"]: each for each in listing["items"]}
            yield objects
            watch = f"{path}?watch=true&resourceVersion={listing['metadata']['resourceVersion']}"
            with contextlib.suppress(aiohttp.ClientError):
                async with self._request("GET", watch) as reply:
                    async for line in reply.content:
                        if (event := json.loads(line)).get("type", "ERROR") == "ERROR":
                            break
                        objects[name := event["object"]["metadata"]["name"]] = event["object"]
                        if event["type"] == "DELETED":
                            del objects[name]
                        yield objects
            await asyncio.sleep(0.2)

    def _request(self, method, path, body=None, kind="json"):
        return self._stack.session.request(
            method,
            _URL + path,
            data=body and json.dumps(body),
            headers={
                "authorization": f"Bearer {self._token}",
                "content-type": f"application/{kind}",
            },
            ssl=self.certificates.client_context,
            timeout=aiohttp.ClientTimeout(),
        )

    def _write_kubeconfig(self):
        parts = {
            "cluster": {"server": _URL, "certificate-authority": str(self.certificates.ca)},
            "user": {"token": self._token},
            "context": {"cluster": "test", "user": "test", "namespace": NAMESPACE},
        }
        config = {f"{kind}s": [{"name": "test", kind: part}] for kind, part in parts.items()}
        config |= {"apiVersion": "v1", "kind": "Config", "current-context": "test"}
        self.kubeconfig.touch(0o600)
        self.kubeconfig.write_text(json.dumps(config))
