import json

from crossdock_router.accounting.chat_history import ChatHistoryReader
from crossdock_router.accounting.labels import PARITY_LABEL
from crossdock_router.store import clock
from crossdock_router.telemetry.sums import Account, Sums
from support.engine import MODEL
from support.stack import policy, pool


async def test_yesterdays_chat_in_the_ledger_rents_endpoints_today(stack, engine):
    peak = pool(billing="on_demand", start_time="5m", max_concurrency=10)
    rules = policy(pool(engine, max_concurrency=10), peak, interactive={"pools": ["gpu", "tpu"]})
    front = await stack.router(rules)
    ledger, hour = front.router._ledger, Sums(slot_seconds=40 * 3600)
    ledger.close_books(clock.now())
    for lane, labels in ("interactive", ()), ("batch", ()), ("interactive", (PARITY_LABEL,)):
        ledger._open[Account("work", "gpu", model=MODEL, lane=lane, labels=labels)].add(hour)
    ledger.close_books(clock.now() - 24 * 3600)
    await front.router._totals.publish(clock.now(), at_once=True)

    await ChatHistoryReader(ledger, front.router.slots).forecast()
    scale = json.loads((await front.request("GET", "/scale/tpu")).content_bytes)
    assert scale["endpoints"] == 5  # 40 calls and their headroom are 60 slots, and 10 are reserved
