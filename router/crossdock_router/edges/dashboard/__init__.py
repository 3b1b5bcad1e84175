"""The read-only dashboard: one JSON view of the fleet, and the page that draws it."""
