# yaml-language-server: $schema=../docs/policy.schema.json
version: 1

pools:
  gpu:
    accelerator: gpu
    chip: h100
    engine: vllm
    endpoints: [http://127.0.0.1:8001, http://127.0.0.1:8003]
    max_concurrency: 64 # per endpoint, across all replicas
    usd_per_endpoint_hour: 6.00
  tpu:
    accelerator: tpu
    chip: v6e
    engine: vllm
    endpoints: [http://127.0.0.1:8002]
    max_concurrency: 256
    usd_per_endpoint_hour: 2.70

aliases:
  gpt-4o-mini: HuggingFaceTB/SmolLM2-135M-Instruct

classify: # the first match wins
  - name: nightly-evals
    when: '"job" in labels && labels.job == "eval"'
    lane: batch
    eval: true
  - name: long-documents
    when: prompt_tokens > 30000 && !stream
    lane: batch

lanes:
  interactive:
    pools: [gpu]
    spill: [tpu] # when the GPUs would miss the goal
    ttft_p95: 500ms
  batch:
    pools: [tpu]
    backfill: [gpu] # idle GPU slots, given back as soon as chat needs them
    deadline: 24h
    max_wait: 4m

# Once there are tenants, every call needs a key.
# tenants:
#   search: {key_env: SEARCH_KEY, weight: 2}
#   evals: {key_env: EVALS_KEY, lane: batch}
#   infra: {key_env: INFRA_KEY, admin: true}
