"""Simulated fleets, and how well the simulator matches real ones."""
