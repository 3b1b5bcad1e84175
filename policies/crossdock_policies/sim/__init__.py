"""Replays traces through the production scheduler in virtual time."""
