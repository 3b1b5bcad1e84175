"""Three ways to attend over the paged KV cache: for a CPU, for CUDA, and with static shapes."""
