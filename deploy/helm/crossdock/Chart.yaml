apiVersion: v2
name: crossdock
description: Routes LLM requests across GPU and TPU pools
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
