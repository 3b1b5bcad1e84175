"""Runs the Llama family and BERT in JAX, on tpu, gpu and cpu."""
