"""`crossdock batch`."""
