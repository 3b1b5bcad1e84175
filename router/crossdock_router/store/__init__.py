"""Redis and the blob store."""
