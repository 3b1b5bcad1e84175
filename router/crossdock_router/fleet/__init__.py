"""The engines behind the router, and the replicas that share them."""
