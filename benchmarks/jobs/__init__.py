"""The cost of large jobs, small jobs and tables."""
