version: 1
pools:
  chat: {accelerator: cpu, engine: crossdock, endpoints: [http://chat:8000], max_concurrency: 32}
  bulk: {accelerator: cpu, engine: crossdock, endpoints: [http://bulk:8000], max_concurrency: 32}
lanes:
  interactive: {pools: [chat]}
  batch: {pools: [bulk], backfill: [chat]}
tenants:
  admin: {key_env: CROSSDOCK_API_KEY, admin: true}
