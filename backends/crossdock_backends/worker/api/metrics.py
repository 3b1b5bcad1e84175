"""`/metrics`."""

from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from crossdock_backends.worker.engine import Load


class LoadMetrics(Collector):
    """The Prometheus collector of the engine's load."""

    def __init__(self, load: Load) -> None:
        self._load = load

    def collect(self) -> Iterator[Metric]:
        load = self._load
        for name, meaning, value in (
            ("requests_running", "Sequences in the batch.", load.running),
            ("requests_waiting", "Sequences queued or preempted.", load.waiting),
            ("kv_usage", "Share of the KV cache that running sequences hold.", load.kv_usage),
            ("cache_tokens", "The tokens that the prefix cache can hold.", load.cache_tokens),
        ):
            yield GaugeMetricFamily(f"crossdock_worker_{name}", meaning, value)
        yield CounterMetricFamily(
            "crossdock_worker_compilations", "Compilations since warm-up.", load.compilations
        )
