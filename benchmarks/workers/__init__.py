"""The speed and correctness of the torch and JAX workers."""
