# Moves the chat worker to an Nvidia GPU: docker compose -f compose.yaml -f gpu.yaml up --build
# Change that pool's `accelerator` in policy/policy.yaml too.
services:
  chat:
    build: {target: worker-cuda}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]
