"""`crossdock advise`."""
