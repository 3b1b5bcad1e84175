"""What to reserve and what to rent, for the demand that a router has seen."""
