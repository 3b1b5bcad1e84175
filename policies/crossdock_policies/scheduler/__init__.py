"""The state machine that decides when and where each call and line runs."""
