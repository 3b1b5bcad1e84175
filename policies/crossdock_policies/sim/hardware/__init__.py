"""Models and chips, from which a profile is worked out."""
