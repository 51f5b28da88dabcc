"""What /metrics reports, in Prometheus's format."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from awq.serve.link import EngineLink

SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)


class ServerMetrics(Collector):
    def __init__(self, link: EngineLink) -> None:
        self._link = link
        self.registry = registry = CollectorRegistry()
        statuses = "Requests for text, by their status. 499 is a client that hung up."
        self.requests = Counter("awq_requests", statuses, ["status"], registry=registry)
        self.prompt_tokens = Counter(
            "awq_prompt_tokens", "Tokens of the prompts that were answered.", registry=registry
        )
        self.cached_tokens = Counter("awq_cached_tokens", "Those of them that the cache had.", registry=registry)
        self.answer_tokens = Counter("awq_generated_tokens", "Tokens of answers.", registry=registry)
        self.first_token = Histogram(
            "awq_time_to_first_token_seconds", "From a request's arrival.", buckets=SECONDS, registry=registry
        )
        self.duration = Histogram(
            "awq_request_duration_seconds", "Of the requests that succeeded.", buckets=SECONDS, registry=registry
        )
        registry.register(self)

    def collect(self) -> Iterator[Metric]:
        load = self._link.load
        yield GaugeMetricFamily("awq_running", "Answers that the engine is working on.", load.running)
        yield GaugeMetricFamily("awq_waiting", "Answers that wait for a place or for pages.", load.waiting)
        yield GaugeMetricFamily(
            "awq_cache_use_ratio", "The share of the cache that running answers hold.", load.cache_use
        )
        yield CounterMetricFamily("awq_preemptions", "Times that an answer gave up its pages.", load.preemptions)
        yield CounterMetricFamily("awq_drafted_tokens", "Tokens that were guessed ahead.", load.drafted)
        yield CounterMetricFamily("awq_accepted_tokens", "Those of them that stood.", load.accepted)
