"""The text of /metrics: the coordinator's own metrics, its current status, and the counts of refused requests."""

from collections.abc import Iterator, Mapping
from typing import Any

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from outrider.api.engine import Engine
from outrider.wire.inference_pb2 import StatusResponse


class _StatusCollector(Collector):
    def __init__(self, status: StatusResponse, refusals: Mapping[tuple[str, str], int]) -> None:
        self._status, self._refusals = status, refusals

    def collect(self) -> Iterator[Metric]:
        status, stats, gauge, counter = self._status, self._status.speculation, GaugeMetricFamily, CounterMetricFamily
        targets = [worker for worker in status.workers if worker.role == "target"]
        usage = sum(worker.kv_tokens_in_use for worker in targets) / sum(worker.kv_tokens for worker in targets)
        for kind, name, help_text, value in (
            (gauge, "num_requests_running", "Sequences in the targets' batches", status.running),
            (gauge, "num_requests_waiting", "Sequences in the queue", status.waiting),
            (gauge, "kv_cache_usage_perc", "Of the targets' pools, by live requests; 1 is full", usage),
            (gauge, "spec_decode_enabled", "0 while speculation is switched off", status.speculation_enabled),
            (counter, "num_preemptions", "Times that a sequence gave up its pages", status.preemptions),
            (counter, "spec_decode_num_drafts", "Verifications that had a draft", stats.rounds),
            (counter, "spec_decode_num_draft_tokens", "Draft tokens verified", stats.drafted),
            (counter, "spec_decode_num_accepted_tokens", "Draft tokens that became output", stats.accepted),
            (counter, "spec_decode_num_replays", "Steps that recomputed accepted tokens", stats.replays),
            (counter, "spec_decode_num_draft_ahead_hits", "Drafts that were made ahead", status.draft_ahead.hits),
        ):
            yield self._family(kind, name, help_text, [], {(): value})

        positions = {(str(position),): count for position, count in enumerate(stats.accepted_per_position)}
        help_text = "Drafts that were accepted past this position"
        yield self._family(counter, "spec_decode_num_accepted_tokens_per_pos", help_text, ["position"], positions)

        help_text = "Calls that were refused, by the error's code and the field at fault"
        yield self._family(counter, "request_refused", help_text, ["code", "field"], self._refusals)

        workers, labels = {(w.role, str(w.index)): w for w in status.workers}, ["role", "index"]
        for kind, name, help_text, values in (
            (gauge, "worker_up", "1 while it is ready", {key: w.state == "ready" for key, w in workers.items()}),
            (gauge, "worker_kv_tokens_in_use", "By live requests", {k: w.kv_tokens_in_use for k, w in workers.items()}),
            (counter, "worker_restarts", "Returns after a failure", {key: w.restarts for key, w in workers.items()}),
        ):
            yield self._family(kind, name, help_text, labels, values)

    def _family(
        self,
        kind: type[GaugeMetricFamily | CounterMetricFamily],
        name: str,
        help_text: str,
        labels: list[str],
        values: Mapping[Any, float],
    ) -> Metric:
        family = kind(f"outrider:{name}", help_text, labels=["model_name", *labels])
        for key, value in values.items():
            family.add_metric([self._status.model, *key], float(value))
        return family


def exposition(engine: Engine, refusals: Mapping[tuple[str, str], int]) -> bytes:
    return generate_latest(_StatusCollector(engine.status(), refusals)) + generate_latest(
        engine.coordinator.metrics.registry
    )
