"""Leasing a job's lines, running them and ending the job."""
