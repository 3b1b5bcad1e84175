"""The two transports. Only this package knows how callers connect."""
