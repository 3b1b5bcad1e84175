"""Talks to inference engines, and holds Crossdock's own two workers."""
