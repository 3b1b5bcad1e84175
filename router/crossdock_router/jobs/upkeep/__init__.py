"""Rebuilding Redis, and removing what is old."""
