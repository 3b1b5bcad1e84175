"""Leasing a job's lines and running them."""
