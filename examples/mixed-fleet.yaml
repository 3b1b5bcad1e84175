# yaml-language-server: $schema=../docs/policy.schema.json
# Two regions and two models, on GPUs and TPUs. docs/fleets.md explains each key.
version: 1

x-gpu: &gpu
  accelerator: gpu
  chip: h100
  engine: vllm
  models: {big: org/big-fp8, coder: org/coder} # our name: the engine's
  context: 32768
  usd_per_endpoint_hour: 6.00

x-tpu: &tpu
  accelerator: tpu
  chip: v6e
  engine: vllm
  models: {big: org/big}
  context: 8192
  max_concurrency: 256
  usd_per_endpoint_hour: 2.70
  start_time: 10m

pools:
  gpu-us: {<<: *gpu, endpoints: [http://gpu-us.example:8000]}
  gpu-eu: {<<: *gpu, endpoints: [http://gpu-eu.example:8000]}
  tpu-us: {<<: *tpu, endpoints: [http://tpu-us.example:8000]}
  tpu-eu: {<<: *tpu, endpoints: [http://tpu-eu.example:8000]}
  hosted:
    accelerator: hosted
    engine: openai
    endpoints: [https://hosted.example]
    key_env: HOSTED_KEY
    models: {big: vendor/big-latest}
    context: 131072
    usd_per_million_tokens: {input: 0.60, output: 2.40}

classify:
  - name: autocomplete
    when: model == "coder"
    lane: interactive
    ttft_p95: 150ms
  - name: eu-data # a rule with no lane binds wherever it stands
    when: labels.region == "eu"
    pools: [gpu-eu, tpu-eu]

lanes:
  interactive:
    pools: [gpu-us, gpu-eu]
    spill: [hosted] # when the GPUs are too slow, down, or too small for the prompt
    canary: {pool: tpu-us, share: 5%}
    ttft_p95: 500ms
  batch:
    pools: [tpu-us, tpu-eu]
    backfill: [gpu-us, gpu-eu]

tenants:
  infra: {key_env: INFRA_KEY, admin: true}
  search: {key_env: SEARCH_KEY}
  health: {key_env: HEALTH_KEY, pools: [gpu-eu, tpu-eu], models: [big]}
