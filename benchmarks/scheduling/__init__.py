"""Backfill, preemption and agent runs, through a live router."""
