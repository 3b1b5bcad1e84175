"""The CPU, latency and memory that the gateway adds."""
