"""How many pages and states each worker's cache groups get, and what those sizes allow.

The first group is the KV pool, which `--kv-cache-tokens` sizes. The others are bounded: a sequence takes a window or a
state in them however long it is, so they are sized by the number of sequences.
"""

import bisect
import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from outrider.config import EngineConfig, Role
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


def size_groups(setup: ModelSetup, footprints: Mapping[Role, Sequence[Footprint]]) -> dict[Role, list[int]]:
    """For each role, the size of each cache group. `footprints` has one for each rank of each worker.

    A drafter gets as much as its share of the targets have together.
    """
    config = setup.config
    on_gpu = footprints["target"][0].gpu_bytes > 0
    scale = {"target": 1, "draft": -(-config.data_parallel_size // config.draft_replicas)}
    with_kv = [role for role in footprints if role == "target" or any(f.kv_bytes_per_token for f in footprints[role])]
    workers = {role: setup.worker(role) for role in footprints}  # each works out its cache groups once
    max_len = workers["target"].max_len
    longest = max(_most_entries(config, workers[role].cache_groups, max_len, on_gpu) for role in with_kv)
    useful_tokens = min(longest * config.max_num_seqs, 2**31 if on_gpu else max(longest, _CPU_KV_TOKENS))
    most_pages = pages_for(config.kv_cache_tokens or useful_tokens)

    needs: dict[Role, list[_Need]] = {}
    for role, worker in workers.items():
        bounded = [_need(group, config, worker.max_len, most_pages, on_gpu) for group in worker.cache_groups[1:]]
        needs[role] = [need._replace(wanted=need.wanted * scale[role]) for need in bounded]

    def footprints_at(share: float, cap: int) -> list[Footprint]:
        return [
            replace(
                footprint,
                kv_bytes_per_token=footprint.kv_bytes_per_token * scale[role],
                bounded_bytes=sum(need.size(share, cap * scale[role]) * need.unit_bytes for need in needs[role]),
            )
            for role in footprints
            for footprint in footprints[role]
        ]

    share = bounded_share(
        footprints_at(1, most_pages), config.kv_cache_tokens, useful_tokens, config.gpu_memory_utilization
    )

    def pages_at(cap: int) -> int:
        return pool_pages(
            footprints_at(share, cap), config.kv_cache_tokens, useful_tokens, config.gpu_memory_utilization
        )

    def is_too_large(cap: int) -> bool:
        try:
            return pages_at(cap) < cap
        except StartupError:
            return True

    # A windowed pool has no use for more pages than the first one has, so it is capped at as many as then fit there.
    cap = most_pages
    if not config.kv_cache_tokens:
        cap = max(1, bisect.bisect_left(range(1, most_pages + 1), True, key=is_too_large))
    pages = pages_at(cap)
    return {
        role: [pages * scale[role], *(need.size(share, cap * scale[role]) for need in needs[role])]
        for role in footprints
    }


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
    fitting = states - min(_CACHED_PREFIXES, states // 4)
    if fitting < config.max_num_seqs:
        log.warning(
            "there is memory for %d recurrent states, so --max-num-seqs is lowered to %d; "
            "a lower --kv-cache-tokens or --max-draft-nodes leaves room for more",
            states,
            fitting,
        )
    return min(fitting, config.max_num_seqs)
