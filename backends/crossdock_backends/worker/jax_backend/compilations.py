"""Counts what XLA compiles in this process, whoever asked for it."""

import jax.monitoring


class CompilationCounter:
    """A count of the programs that XLA has compiled."""

    def __init__(self) -> None:
        self.count = 0
        jax.monitoring.register_event_duration_secs_listener(self._on_event)

    def _on_event(self, event: str, duration_secs: float, **details: str | int) -> None:
        self.count += event == "/jax/core/compile/backend_compile_duration"
