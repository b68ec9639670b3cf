"""What the server has done since it started. The names are vLLM's wherever it has one."""

import bisect
import itertools
import time
from collections.abc import Iterator, Mapping, Sequence

from prometheus_client import CollectorRegistry, Counter
from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from outrider.cluster.requests.statistics import AcceptanceStats

_SECONDS = [factor * 10.0**power for power in range(-3, 3) for factor in (1, 1.5, 2.5, 4, 6)]
_TOKENS = [factor * 10**power for power in range(6) for factor in (1, 2, 5)]
_PHASES = ("plan", "propose", "verify", "commit")


class Histogram:
    """A round adds to one of these for each sequence. The library's own take a lock and scan every bucket."""

    def __init__(self, edges: Sequence[float]) -> None:
        self._edges, self._counts, self.sum = edges, [0] * (len(edges) + 1), 0.0

    def observe(self, value: float) -> None:
        self._counts[bisect.bisect_left(self._edges, value)] += 1
        self.sum += value

    def buckets(self) -> list[tuple[str, float]]:
        return list(zip([*map(floatToGoString, self._edges), "+Inf"], itertools.accumulate(self._counts), strict=True))


class _Timing:
    def __init__(self, histogram: Histogram) -> None:
        self._histogram = histogram

    def __enter__(self) -> None:
        self._started = time.monotonic()

    def __exit__(self, *_: object) -> None:
        self._histogram.observe(time.monotonic() - self._started)


class Metrics(Collector):
    """The gauges, and the counters of drafts, are read from the server's status by `api/monitoring.py`."""

    def __init__(self, model_name: str) -> None:
        self.registry = registry = CollectorRegistry()
        self.speculation = AcceptanceStats()
        self.ahead_hits = 0
        self._model_name = model_name
        self._histograms: list[tuple[str, str, Mapping[str | None, Histogram]]] = []  # each by phase, if it has phases

        def counter(name: str, meaning: str) -> Counter:
            return Counter(f"outrider:{name}", meaning, ["model_name"], registry=registry).labels(model_name)

        def histograms(name: str, meaning: str, phases: Sequence[str | None]) -> Mapping[str | None, Histogram]:
            edges = [round(edge, 4) for edge in _SECONDS] if name.endswith("seconds") else _TOKENS
            self._histograms.append((name, meaning, {phase: Histogram(edges) for phase in phases}))
            return self._histograms[-1][2]

        def histogram(name: str, meaning: str) -> Histogram:
            return histograms(name, meaning, [None])[None]

        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens of the requests that got a first token")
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
        self._phases = histograms("round_phase_seconds", "The time that a round spends in each of its steps", _PHASES)
        self._finished = Counter(
            "outrider:request_success", "Finished choices", ["model_name", "finished_reason"], registry=registry
        )
        registry.register(self)

    def collect(self) -> Iterator[Metric]:
        model, totals = self._model_name, self.speculation
        for name, meaning, value in (
            ("generation_tokens", "Tokens committed", totals.tokens),
            ("forced_tokens", "Committed tokens that a constraint left no choice about", totals.forced),
            ("target_passes", "The target's passes over each sequence, from its first token on", totals.passes),
        ):
            counter = CounterMetricFamily(f"outrider:{name}", meaning, labels=["model_name"])
            counter.add_metric([model], value)
            yield counter
        for name, meaning, by_phase in self._histograms:
            family = HistogramMetricFamily(f"outrider:{name}", meaning, labels=["model_name", "phase"])
            for phase, histogram in by_phase.items():
                family.add_metric([model, phase] if phase else [model], histogram.buckets(), histogram.sum)
            yield family

    def timing(self, phase: str) -> _Timing:
        return _Timing(self._phases[phase])

    def record_phase(self, phase: str, seconds: float) -> None:
        self._phases[phase].observe(seconds)

    def count_finish(self, reason: str) -> None:
        self._finished.labels(self._model_name, reason).inc()
