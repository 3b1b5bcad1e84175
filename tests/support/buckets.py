"""Object stores on loopback: SeaweedFS as a real S3 server, and a mock for what it cannot show.

Each gives static credentials and its own address, so that obstore asks no metadata service.
"""

import asyncio
import json
import re
import socket
from datetime import UTC, datetime
from email.utils import format_datetime

from aiohttp import web

from support.stack import Process
from support.tools import tool
from support.waiting import free_port, until

BUCKET = "crossdock"
_KEY, _SECRET = "test-key", "test-secret"


def s3_environment(url):
    return {
        "AWS_ENDPOINT": url,
        "AWS_ALLOW_HTTP": "true",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_REGION": "us-east-1",
        "AWS_ACCESS_KEY_ID": _KEY,
        "AWS_SECRET_ACCESS_KEY": _SECRET,
    }


def gcs_environment(url):
    account = {"gcs_base_url": url, "disable_oauth": True}
    account |= {"client_email": "", "private_key": "", "private_key_id": ""}
    return {"GOOGLE_SERVICE_ACCOUNT_KEY": json.dumps(account), "GOOGLE_ALLOW_HTTP": "true"}


async def seaweedfs(stack):
    """A running server with an empty bucket. `start` brings it back after a kill."""
    folder = stack.path("seaweedfs")
    folder.mkdir()
    login = {"accessKey": _KEY, "secretKey": _SECRET}
    identity = {
        "name": "test",
        "credentials": [login],
        "actions": ["Admin", "Read", "Write", "List"],
    }
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    ports = {part: free_port() for part in ("master", "volume", "filer", "s3")}
    command = [await tool("weed", "seaweedfs"), "server", f"-dir={folder}", "-s3"]
    command += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"]
    command += ["-master.volumeSizeLimitMB=256", "-volume.max=100", "-s3.port.iceberg=0"]
    command += [f"-s3.config={folder / 's3.json'}"]
    for part, port in ports.items():
        command += [f"-{part}.port={port}", f"-{part}.port.grpc={free_port()}"]
    server = Process(command, folder / "log")
    server.url = f"http://127.0.0.1:{ports['s3']}"

    async def start():
        server.spawn()
        await server.listening(ports["s3"])

    async def bucket_made():
        url = f"http://127.0.0.1:{ports['filer']}/buckets/{BUCKET}/"
        async with stack.session.post(url, skip_auto_headers=["content-type"]) as response:
            return response.status == 201

    server.start = start
    stack.cleanup.callback(lambda: server.process and server.kill())
    await start()
    await until(bucket_made)
    return server


class MockBucket:
    """The part of the XML API, common to S3 and GCS, that small jobs use."""

    def __init__(self, conditional=True):
        self.blobs: dict[str, bytes] = {}
        self.conditions: set[str] = set()  # the headers through which create-if-absent was asked
        self.logins: set[str] = set()
        self.awake = asyncio.Event()
        self.awake.set()
        self._conditional = conditional
        self._written = datetime.now(UTC)

    async def start(self, stack, host="127.0.0.1"):
        app = web.Application()
        app.router.add_get(f"/{BUCKET}", self._list)
        app.router.add_post(f"/{BUCKET}", self._delete_many)
        app.router.add_route("*", f"/{BUCKET}/{{path:.+}}", self._blob)
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.01)
        await runner.setup()
        stack.cleanup.push_async_callback(runner.cleanup)
        listener = socket.create_server((host, 0))
        await web.SockSite(runner, listener).start()
        self.url = f"http://{host}:{listener.getsockname()[1]}"
        return self

    async def _delete_many(self, request):
        await self.awake.wait()
        paths = re.findall("<Key>(.*?)</Key>", await request.text())
        for path in paths:
            self.blobs.pop(path, None)
        deleted = "".join(f"<Deleted><Key>{path}</Key></Deleted>" for path in paths)
        return web.Response(text=f"<DeleteResult>{deleted}</DeleteResult>")

    async def _blob(self, request):
        await self.awake.wait()
        self.logins.add(request.headers.get("authorization", ""))
        path, body = request.match_info["path"], await request.read()
        headers = {"etag": '"1"', "last-modified": format_datetime(self._written, usegmt=True)}
        if request.method == "PUT":
            absent_only = {"if-none-match": "*", "x-goog-if-generation-match": "0"}
            asked = {
                name for name, text in absent_only.items() if request.headers.get(name) == text
            }
            self.conditions |= asked
            if asked and self._conditional and path in self.blobs:
                raise web.HTTPPreconditionFailed
            self.blobs[path] = body
            return web.Response(headers=headers)
        if path not in self.blobs:
            raise web.HTTPNotFound
        if request.method == "DELETE":
            del self.blobs[path]
            return web.Response(status=204)
        data, wanted = self.blobs[path], request.http_range
        if wanted.start is None:
            return web.Response(body=data, headers=headers)
        headers["content-range"] = f"bytes {wanted.start}-{wanted.stop - 1}/{len(data)}"
        return web.Response(body=data[wanted], status=206, headers=headers)

    async def _list(self, request):
        await self.awake.wait()
        prefix, entries = request.query.get("prefix", ""), set()
        for path, data in self.blobs.items():
            folder, slash, _ = path.removeprefix(prefix).partition("/")
            if not path.startswith(prefix):
                continue
            if slash and "delimiter" in request.query:
                entries.add(f"<CommonPrefixes><Prefix>{prefix}{folder}/</Prefix></CommonPrefixes>")
            else:
                entries.add(
                    f"<Contents><Key>{path}</Key><Size>{len(data)}</Size>"
                    f"<LastModified>{self._written.isoformat()}</LastModified></Contents>"
                )
        return web.Response(text=f"<ListBucketResult>{''.join(sorted(entries))}</ListBucketResult>")
