"""The one list of what is wrong, for the dashboard, `crossdock problems` and the alerts."""
