"""What /metrics reports. Where vLLM has a name for a figure we use it, so that dashboards and gateways keep working."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from moeray.cluster.client import EngineClient

_SECONDS = [step * 10.0**power for power in range(-3, 3) for step in (1, 2, 3, 5, 7.5)]
_TOKENS = [4**power for power in range(11)]

# (name, help, the field of the scheduler's `Stats`)
_GAUGES = [
    ("vllm:num_requests_running", "Sequences that are running.", "running"),
    ("vllm:num_requests_waiting", "Sequences in the queue.", "waiting"),
    ("vllm:kv_cache_usage_perc", "The share of KV pages that running sequences hold, from 0 to 1.", "kv_usage"),
]
_COUNTERS = [
    ("vllm:prompt_tokens", "Prompt tokens taken in.", "prompt_tokens"),
    ("vllm:generation_tokens", "Tokens generated.", "generated_tokens"),
    ("vllm:prefix_cache_queries", "Tokens looked up in the prefix cache.", "prefix_queried_tokens"),
    ("vllm:prefix_cache_hits", "Tokens found in the prefix cache.", "prefix_hit_tokens"),
    ("vllm:num_preemptions", "Sequences sent back to the queue for want of pages.", "preemptions"),
    ("moeray:steps", "Steps run.", "steps"),
    ("moeray:step_seconds", "Time with a step in flight.", "step_seconds"),
]


class Metrics(Collector):
    """The engine's figures include the crashed engines that this router saw. The rest are its own."""

    def __init__(self, engine: EngineClient, model_name: str) -> None:
        self._engine = engine
        self._model_name = model_name
        self._registry = CollectorRegistry()
        self._registry.register(self)
        self.first_token = self._histogram("vllm:time_to_first_token_seconds", "From arrival to the first token.")
        self.inter_token = self._histogram("vllm:inter_token_latency_seconds", "Between a request's tokens.")
        self.latency = self._histogram("vllm:e2e_request_latency_seconds", "From arrival to the last token.")
        self.prompt_tokens = self._histogram("vllm:request_prompt_tokens", "Prompt tokens of a request.", _TOKENS)
        self.output_tokens = self._histogram("vllm:request_generation_tokens", "Output tokens of a request.", _TOKENS)
        self._finished = self._counter("vllm:request_success", "Sequences that finished.", "finished_reason")
        self._errors = self._counter("moeray:request_errors", "Requests refused, failed or cancelled.", "kind")

    def _histogram(self, name: str, help: str, buckets: list[float] | list[int] = _SECONDS) -> Histogram:
        rounded = [round(bucket, 4) for bucket in buckets]
        return Histogram(name, help, ["model_name"], registry=self._registry, buckets=rounded).labels(self._model_name)

    def _counter(self, name: str, help: str, label: str) -> Counter:
        return Counter(name, help, ["model_name", label], registry=self._registry)

    def count_finish(self, reason: str) -> None:
        self._finished.labels(self._model_name, reason).inc()

    def count_error(self, kind: str) -> None:
        """`kind` is an HTTP status, `failed` or `cancelled`."""
        self._errors.labels(self._model_name, kind).inc()

    def collect(self) -> Iterator[Metric]:
        ready = GaugeMetricFamily("moeray:engine_ready", "1 while the engine can generate.", labels=["model_name"])
        ready.add_metric([self._model_name], self._engine.ready)
        yield ready
        recoveries = CounterMetricFamily("moeray:recoveries", "Restarts after a crash or hang.", labels=["model_name"])
        recoveries.add_metric([self._model_name], self._engine.recoveries)
        yield recoveries
        for kind, table in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            for name, help, field in table:
                family = kind(name, help, labels=["model_name"])
                family.add_metric([self._model_name], getattr(self._engine.stats, field))
                yield family

    def exposition(self) -> bytes:
        return generate_latest(self._registry)
