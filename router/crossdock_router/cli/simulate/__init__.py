"""`crossdock simulate`."""
