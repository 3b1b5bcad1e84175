"""The OpenAI-compatible HTTP surface of a worker."""
