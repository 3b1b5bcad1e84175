import asyncio
import inspect
import socket
import time


async def until(condition, seconds=30):
    """Waits for a plain or async condition to be true, and returns its value."""
    give_up = time.monotonic() + seconds
    while True:
        value = condition()
        if inspect.isawaitable(value):
            value = await value
        if value:
            return value
        assert time.monotonic() < give_up, f"still false after {seconds} s: {_source(condition)}"
        await asyncio.sleep(0.02)


async def problem(front, kind, key=None):
    async def found():
        listed = (await front.admin("ListProblems", key=key)).problems
        return next((each for each in listed if each.kind == kind), None)

    return await until(found)


def _source(condition):
    return inspect.getsource(condition).strip() if inspect.isfunction(condition) else condition


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]
