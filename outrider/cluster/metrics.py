"""What the server has done since it started. The names are vLLM's wherever it has one."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from prometheus_client import CollectorRegistry, Counter, Histogram

from outrider.cluster.requests.statistics import AcceptanceStats

_SECONDS = [factor * 10.0**power for power in range(-3, 3) for factor in (1, 1.5, 2.5, 4, 6)]
_TOKENS = [factor * 10**power for power in range(6) for factor in (1, 2, 5)]
_PHASES = ("plan", "propose", "verify", "commit")


class Metrics:
    """The gauges, and the counters of drafts, are read from the server's status by `api/monitoring.py`."""

    def __init__(self, model_name: str) -> None:
        self.registry = registry = CollectorRegistry()
        self.speculation = AcceptanceStats()
        self.ahead_hits = 0
        self._model_name = model_name

        def counter(name: str, meaning: str) -> Counter:
            return Counter(f"outrider:{name}", meaning, ["model_name"], registry=registry).labels(model_name)

        def labelled_histogram(name: str, meaning: str, *labels: str) -> Histogram:
            buckets = [round(edge, 4) for edge in _SECONDS] if name.endswith("seconds") else _TOKENS
            return Histogram(f"outrider:{name}", meaning, ["model_name", *labels], registry=registry, buckets=buckets)

        def histogram(name: str, meaning: str) -> Histogram:
            return labelled_histogram(name, meaning).labels(model_name)

        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens of the requests that got a first token")
        self._generation_tokens = counter("generation_tokens", "Tokens committed")
        self._forced_tokens = counter("forced_tokens", "Committed tokens that a constraint left no choice about")
        self._passes = counter("target_passes", "The target's passes over each sequence, from its first token on")
        self.prefix_queries = counter("prefix_cache_queries", "Prompt tokens looked for in the prefix cache")
        self.prefix_hits = counter("prefix_cache_hits", "Prompt tokens found in the prefix cache")
        self.failovers = counter("num_failovers", "Requests moved from a failed target to another")
        self.first_token = histogram("time_to_first_token_seconds", "From arrival")
        self.inter_token = histogram("inter_token_latency_seconds", "Between a sequence's outputs, of a round each")
        self.per_token = histogram("request_time_per_output_token_seconds", "A request's mean, after its first")
        self.latency = histogram("e2e_request_latency_seconds", "From arrival to the last token")
        self.queue_time = histogram("request_queue_time_seconds", "From arrival to admission")
        self.prefill_time = histogram("request_prefill_time_seconds", "From admission to the first token")
        self.decode_time = histogram("request_decode_time_seconds", "From the first token to the last")
        self.prompt_length = histogram("request_prompt_tokens", "Of each finished request")
        self.output_length = histogram("request_generation_tokens", "Of each finished choice")
        phases = labelled_histogram("round_phase_seconds", "The time that a round spends in each of its steps", "phase")
        self._phases = {phase: phases.labels(model_name, phase) for phase in _PHASES}
        self._finished = Counter(
            "outrider:request_success", "Finished choices", ["model_name", "finished_reason"], registry=registry
        )

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        started = time.monotonic()
        yield
        self._phases[phase].observe(time.monotonic() - started)

    def count_pass(self, tokens: int, forced: int) -> None:
        self.speculation.record_pass(tokens, forced)
        self._passes.inc()
        self._generation_tokens.inc(tokens)
        self._forced_tokens.inc(forced)

    def count_finish(self, reason: str) -> None:
        self._finished.labels(self._model_name, reason).inc()
