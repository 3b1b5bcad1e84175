"""An OpenAI-compatible inference server: one batching loop, run by torch or by JAX."""
