"""Where work runs: filters say where it may, tiers what to try first, and scorers which is best."""
