"""A whole day of work, made up from a few numbers, and the cheapest fleet for it."""
