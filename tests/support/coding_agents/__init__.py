"""Real coding agents, each in a scripted session through the router."""
