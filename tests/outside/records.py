"""What a router says that it did."""

from collections import Counter

from crossdock.v1 import admin_pb2


async def calls_by_route(front):
    """How many calls had each lane, rule, pool and outcome."""
    pages = front.client.call_stream(front.client.admin.ListCalls, admin_pb2.ListCallsRequest())
    return Counter(
        [
            (call.lane, call.rule, call.attempts[-1].pool if call.attempts else "", call.outcome)
            async for page in pages
            for call in page.calls
        ]
    )
