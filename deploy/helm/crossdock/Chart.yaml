apiVersion: v2
name: crossdock
description: Routes LLM requests across GPU and TPU pools
version: 0.3.0
appVersion: 0.3.0
kubeVersion: ">=1.27.0-0"
