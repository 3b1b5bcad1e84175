"""Batch jobs, from a file to one result for each line."""
