"""Simulated: the cheapest fleet for a day of chat, jobs and agents, beside each baseline."""

GPU_USD = 6.0
RATIOS = (0.25, 0.45, 0.9)
POLICY = """
version: 1
pools:
  gpu: {accelerator: gpu, engine: vllm, priority: low_first, endpoints: [], start_time: 10m}
  tpu: {accelerator: tpu, engine: vllm, priority: low_first, endpoints: [], start_time: 10m}
lanes:
  interactive: {pools: [gpu], ttft_p95: 1s, tpot_p95: 50ms}
  batch: {pools: [tpu]}
"""
