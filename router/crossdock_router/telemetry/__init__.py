"""What the router records about its work: logs, metrics, a timeline and recent calls."""
