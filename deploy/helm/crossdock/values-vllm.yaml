# vLLM on GKE: chat on GPUs, and jobs on TPUs that scale from zero. Pass it with --values, before
# a file of your own. It is written for Qwen/Qwen3-8B: a model of another family needs other
# parsers, which docs/kubernetes.md lists.

poolDefaults:
  engine: vllm
  shutdownSeconds: 120
  # On a TPU a large model loads and compiles for about ten minutes.
  startupSeconds: 1800
  # vLLM has a limit of its own on that wait, which is ten minutes unless raised.
  env: [{name: VLLM_ENGINE_READY_TIMEOUT_S, value: "1800"}]
  resources:
    requests: {cpu: 8, memory: 64Gi}

pools:
  gpu:
    # This image is built on CUDA 13.0, which needs NVIDIA driver 580 or later. If GKE's default
    # is older, create the node pool with gpu-driver-version=latest, or on Autopilot add
    # `cloud.google.com/gke-gpu-driver-version: latest` to the nodeSelector.
    image: vllm/vllm-openai:v0.35.0
    nodeSelector: {cloud.google.com/gke-accelerator: nvidia-h100-80gb}
    args:
      - --max-model-len=32768
      # This turns on vLLM's token API, through which the router resumes reasoning and tool
      # calls. Both images have the flag. Remove it for a release that does not know it.
      - --enable-scale-out
      # Without this, vLLM reports no cached tokens, to callers or to the router's ledger.
      - --enable-prompt-tokens-details
      - --enable-auto-tool-choice
      - --tool-call-parser=hermes
      - --reasoning-parser=qwen3
    policy: {chip: h100, start_time: 5m}
  tpu:
    image: vllm/vllm-tpu:v0.32.0
    chips: 4
    nodeSelector:
      cloud.google.com/gke-tpu-accelerator: tpu-v6e-slice
      cloud.google.com/gke-tpu-topology: 2x2
    maxConcurrency: 128
    args:
      - --max-model-len=32768
      # Each size of step, up to this many tokens, is compiled at the start.
      - --max-num-batched-tokens=2048
      - --enable-scale-out
      - --enable-prompt-tokens-details
      - --enable-auto-tool-choice
      - --tool-call-parser=hermes
      - --reasoning-parser=qwen3
    policy: {chip: v6e, start_time: 10m}
    # With KEDA, the cooldown is no shorter than a start, which is what coming back costs.
    autoscale: {cooldownSeconds: 600}
