"""Runs jobs on real routers while their parts fail, and checks every line."""
