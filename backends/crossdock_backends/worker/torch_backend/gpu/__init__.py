"""The GPU path: Triton kernels and CUDA graphs. Only `paths.py` can be imported without Triton."""
