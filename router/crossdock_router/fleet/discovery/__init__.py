"""Finds the addresses that `dns+` and `k8s+` endpoints stand for."""
