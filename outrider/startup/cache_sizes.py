"""How many pages and states each worker's cache groups get, and what those sizes allow.

The first group is the KV pool, which `--kv-cache-tokens` sizes. The others are bounded: a sequence takes a window or a
state in them however long it is, so they are sized by the number of sequences.
"""

import bisect
import contextlib
import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from outrider.config import USUAL_MAX_NUM_SEQS, EngineConfig, Role
from outrider.errors import StartupError
from outrider.pages import PAGE_SIZE, CacheGroup, pages_for
from outrider.startup.model_setup import ModelSetup
from outrider.workers.runtime.memory import Footprint, bounded_share, pool_pages

log = logging.getLogger(__name__)

CPU_PREFILL_CHUNK = 66  # enough to saturate the kernels, and a stall of about a second for live streams
GPU_PREFILL_CHUNK = 2048

_CPU_KV_TOKENS = 32768  # a CPU is too slow to keep a larger pool busy
_CACHED_PREFIXES = 16  # windows or states for the prefix cache, besides those of a full batch
_GPU_STATES_PER_SEQUENCE = 3  # its own, and the checkpoints of its prompt and of its output
_LARGE_BATCH_LOGIT_ROWS = 2048  # 256 sequences with their drafts


class _Need(NamedTuple):
    """A bounded group's size: the least with which one sequence runs, and the most that is of use."""

    least: int
    wanted: int
    unit_bytes: int
    is_paged: bool

    def size(self, share: float, most_pages: int) -> int:
        size = max(self.least, int(self.wanted * share))
        return min(size, most_pages) if self.is_paged else size


def prefill_chunk(config: EngineConfig, on_gpu: bool) -> int:
    return config.prefill_chunk or (GPU_PREFILL_CHUNK if on_gpu else CPU_PREFILL_CHUNK)


def fit_batch(
    setup: ModelSetup, footprints: Mapping[Role, Sequence[Footprint]]
) -> tuple[ModelSetup, dict[Role, list[int]]]:
    """Returns the setup with the `max_num_seqs` to serve, and the sizes of its cache groups.

    A large batch takes more memory for logits, windows and states, but never at the cost of the start or of context.
    Where it would, a default goes back to the usual one, and a size that was given gets the usual memory for logits.
    """
    config = setup.config
    if config.max_num_seqs <= USUAL_MAX_NUM_SEQS:
        return setup, size_groups(setup, footprints)
    usual = (
        replace(setup, config=replace(config, max_num_seqs=USUAL_MAX_NUM_SEQS)) if config.has_default_batch else setup
    )
    usual_sizes = size_groups(usual, footprints)
    with contextlib.suppress(StartupError):
        with_more_logits = {
            role: [replace(each, logit_rows=_LARGE_BATCH_LOGIT_ROWS) for each in ranks]
            for role, ranks in footprints.items()
        }
        sizes = size_groups(setup, with_more_logits)
        context_pages = min(usual_sizes["target"][0], pages_for(_Demand(setup, footprints).longest))
        is_recurrent = any(group.kind == "recurrent" for group in setup.worker("target").cache_groups)
        batch = _running_states(sizes["target"][-1]) if is_recurrent else config.max_num_seqs
        if sizes["target"][0] >= context_pages and batch > USUAL_MAX_NUM_SEQS:
            return setup, sizes
    if config.has_default_batch:
        log.info("--max-num-seqs is %d, because memory is short for %d", USUAL_MAX_NUM_SEQS, config.max_num_seqs)
    return usual, usual_sizes


def size_groups(setup: ModelSetup, footprints: Mapping[Role, Sequence[Footprint]]) -> dict[Role, list[int]]:
    """For each role, the size of each cache group. `footprints` has one for each rank of each worker."""
    config, demand = setup.config, _Demand(setup, footprints)
    limits = config.kv_cache_tokens, demand.useful_tokens, config.gpu_memory_utilization
    share = bounded_share(demand.footprints(1, demand.most_pages), *limits)

    def pages_at(cap: int) -> int:
        return pool_pages(demand.footprints(share, cap), *limits)

    def is_too_large(cap: int) -> bool:
        try:
            return pages_at(cap) < cap
        except StartupError:
            return True

    # A windowed pool has no use for more pages than the first one has, so it is capped at as many as then fit there.
    cap = demand.most_pages
    if not config.kv_cache_tokens:
        cap = max(1, bisect.bisect_left(range(1, cap + 1), True, key=is_too_large))
    pages = pages_at(cap)
    return {role: [pages * demand.scale[role], *demand.bounded_sizes(role, share, cap)] for role in footprints}


class _Demand:
    """What the workers' caches could use, if memory were no limit.

    Sizes are given for one target. A drafter gets `scale` times as much: what its share of the targets have together.
    """

    def __init__(self, setup: ModelSetup, footprints: Mapping[Role, Sequence[Footprint]]) -> None:
        config, on_gpu = setup.config, footprints["target"][0].gpu_bytes > 0
        workers = {role: setup.worker(role) for role in footprints}  # each works out its cache groups once
        self.longest = longest = max(
            _most_entries(config, workers[role].cache_groups, workers["target"].max_len, on_gpu)
            for role in footprints
            if role == "target" or any(footprint.kv_bytes_per_token for footprint in footprints[role])
        )
        self.useful_tokens = min(longest * config.max_num_seqs, 2**31 if on_gpu else max(longest, _CPU_KV_TOKENS))
        self.most_pages = pages_for(config.kv_cache_tokens or self.useful_tokens)
        self.scale = {"target": 1, "draft": config.targets_per_drafter}
        self._footprints = footprints
        self._needs: dict[Role, list[_Need]] = {}
        for role, worker in workers.items():
            needs = [_need(group, config, worker.max_len, self.most_pages, on_gpu) for group in worker.cache_groups[1:]]
            self._needs[role] = [need._replace(wanted=need.wanted * self.scale[role]) for need in needs]

    def bounded_sizes(self, role: Role, share: float, cap: int) -> list[int]:
        """Each bounded group gets `share` of what it wants, and a windowed one at most `cap` pages."""
        return [need.size(share, cap * self.scale[role]) for need in self._needs[role]]

    def footprints(self, share: float, cap: int) -> list[Footprint]:
        """The workers' footprints, with bounded groups of those sizes."""
        found = []
        for role, needs in self._needs.items():
            sizes = self.bounded_sizes(role, share, cap)
            bounded_bytes = sum(size * need.unit_bytes for size, need in zip(sizes, needs, strict=True))
            found += [
                replace(
                    each, kv_bytes_per_token=each.kv_bytes_per_token * self.scale[role], bounded_bytes=bounded_bytes
                )
                for each in self._footprints[role]
            ]
        return found


def _most_entries(config: EngineConfig, groups: Sequence[CacheGroup], max_len: int, on_gpu: bool) -> int:
    """How many entries one sequence may hold at once in a worker's first group."""
    if window := groups[0].window if groups else config.window:
        return min(max_len, window.size + 3 * max(GPU_PREFILL_CHUNK, prefill_chunk(config, on_gpu)))
    return max_len


def _need(group: CacheGroup, config: EngineConfig, max_len: int, most_pages: int, on_gpu: bool) -> _Need:
    if not group.window:
        states = config.max_num_seqs * (_GPU_STATES_PER_SEQUENCE if on_gpu else 1) + _CACHED_PREFIXES
        return _Need(least=1, wanted=states, unit_bytes=group.unit_bytes, is_paged=False)
    rows = 1 + config.most_tree_rows
    decoding = group.window.most_pages(rows)
    prefilling = group.window.most_pages(2 * prefill_chunk(config, on_gpu) + rows)  # a drafter reads two chunks at once
    wanted = min(most_pages, prefilling + decoding * (config.max_num_seqs - 1 + _CACHED_PREFIXES))
    if not on_gpu and not config.kv_cache_tokens:
        wanted = min(wanted, pages_for(_CPU_KV_TOKENS))
    return _Need(least=min(prefilling, pages_for(max_len)), wanted=wanted, unit_bytes=group.unit_bytes, is_paged=True)


def longest_context(config: EngineConfig, groups: Sequence[CacheGroup], max_len: int, reach: int) -> int:
    """The longest sequence that a target's groups can hold, if a round adds at most `reach` entries to it."""
    longest = max_len
    for group in groups:
        if group.kind == "recurrent" or group.size * PAGE_SIZE >= max_len:
            continue
        if group.window and group.size >= group.window.most_pages(reach):
            continue
        if group.window and config.window:
            tokens = group.window.most_pages(reach) * PAGE_SIZE
            raise StartupError(f"--attention-window needs --kv-cache-tokens {tokens} or more")
        longest = min(longest, group.size * PAGE_SIZE)
    if longest < max_len:
        log.warning("the KV cache holds %d tokens, which limits the context (--kv-cache-tokens)", longest)
    return longest


def largest_batch(config: EngineConfig, groups: Sequence[CacheGroup]) -> int:
    """Each running sequence needs a recurrent state, and some are left over for the prefix cache."""
    if groups[-1].kind != "recurrent":
        return config.max_num_seqs
    states = groups[-1].size
    fitting = _running_states(states)
    if fitting < (USUAL_MAX_NUM_SEQS if config.has_default_batch else config.max_num_seqs):
        log.warning(
            "there is memory for %d recurrent states, so --max-num-seqs is lowered to %d; "
            "a lower --kv-cache-tokens or --max-draft-nodes leaves room for more",
            states,
            fitting,
        )
    return min(fitting, config.max_num_seqs)


def _running_states(states: int) -> int:
    return states - min(_CACHED_PREFIXES, states // 4)
