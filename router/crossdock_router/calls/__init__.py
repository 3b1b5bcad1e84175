"""The path of a call, from its body to an engine's answer."""
