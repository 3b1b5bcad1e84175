"""Runs transformers models on cuda (Nvidia and ROCm), tpu (TorchTPU) and cpu."""
