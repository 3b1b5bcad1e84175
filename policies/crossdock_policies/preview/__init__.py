"""What a policy would do, before it is live."""
