"""Ending jobs, rebuilding Redis, and removing what is old."""
