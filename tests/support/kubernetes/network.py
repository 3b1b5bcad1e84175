"""The addresses of the node and its pods. Kubernetes refuses endpoints on 127.0.0.1."""

import asyncio
import ipaddress

NODE_ADDRESS = "10.244.0.1"


def pod_addresses():
    return (str(address) for address in ipaddress.ip_network("10.244.16.0/20").hosts())


async def ip(*commands):
    child = await asyncio.create_subprocess_exec("ip", "-batch", "-", stdin=asyncio.subprocess.PIPE)
    await child.communicate("\n".join([*commands, ""]).encode())
    assert child.returncode == 0, commands
