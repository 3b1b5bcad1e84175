"""Jobs against their deadlines: what is left, the plan, and the lines to lease next."""
