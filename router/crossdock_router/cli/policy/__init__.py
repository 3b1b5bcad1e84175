"""`crossdock policy`."""
