"""A real Kubernetes control plane, with stand-ins for the scheduler and the kubelet."""
