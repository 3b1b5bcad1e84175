"""The live policy: its file, its versions, its secrets and its guard."""
