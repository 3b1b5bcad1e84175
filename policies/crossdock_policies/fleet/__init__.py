"""Pools and endpoints as the scheduler sees them: load, speed and cached prefixes."""
