"""Crossdock's routing decisions. Pure: no network, no Redis, and the clock is an argument."""
