"""What the router records about its work: logs, metrics, traces and recent calls."""
