"""The Crossdock service: gateway, jobs, stores and command line."""
