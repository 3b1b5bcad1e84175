"""`crossdock demo`."""
