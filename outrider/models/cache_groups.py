"""Sorting a model's layers into cache groups: full attention, attention within a window, and recurrent layers."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

from outrider.kernels.operations import AttentionSpec, DeltaNetSpec
from outrider.kernels.program import Instruction, layout_name
from outrider.models.blocks.base import LAYOUT
from outrider.pages import PAGE_SIZE, CacheGroup, Window


def cache_groups(specs: Iterable[object], limit: Window | None, max_nodes: int, is_fp8: bool) -> list[CacheGroup]:
    """The longest window comes first, and a recurrent group last. `limit` is `--attention-window`."""
    page_bytes: Counter[Window | None] = Counter()
    pair_bytes = 2 if is_fp8 else 4  # of one element of a key, and one of a value
    state_bytes = 0
    for spec in specs:
        if isinstance(spec, AttentionSpec) and spec.kv_layer is None:
            page_bytes[_window(spec, limit)] += PAGE_SIZE * spec.kv_heads * spec.head_dim * pair_bytes
        elif isinstance(spec, DeltaNetSpec):
            memory, recent = spec.outputs * spec.key_dim, (spec.convolution.shape[1] - 1) * spec.channels
            state_bytes += (memory + recent + max_nodes * spec.inputs) * 4
    windows = sorted(page_bytes, key=lambda window: (window is None, window), reverse=True)
    groups = [
        CacheGroup("windowed" if each else "full", window=each, unit_bytes=page_bytes[each], is_fp8=is_fp8)
        for each in windows
    ]
    if state_bytes:
        groups.append(CacheGroup("recurrent", unit_bytes=state_bytes, max_nodes=max_nodes))
    return groups


def assign_group(instruction: Instruction[object], groups: Sequence[CacheGroup]) -> Instruction[object]:
    """Give an instruction the size, the window and the precision of its cache group, and that group's layout."""
    spec, inputs, output = instruction
    index = 0
    if isinstance(spec, AttentionSpec):
        index = _group_of(spec, groups)
        size, sinks = groups[index].window or (None, 0)
        spec = replace(spec, pages=groups[index].size, window=size, sinks=sinks, fp8_cache=groups[index].is_fp8)
    elif isinstance(spec, DeltaNetSpec):
        index = len(groups) - 1
        spec = replace(spec, slots=groups[index].size, max_nodes=groups[index].max_nodes)
    return Instruction(spec, tuple(layout_name(index) if name == LAYOUT else name for name in inputs), output)


def _window(spec: AttentionSpec, limit: Window | None) -> Window | None:
    """A layer keeps its own window if that is within the limit."""
    if spec.window and (limit is None or spec.window <= limit.recent):
        return Window(spec.window, sinks=0)
    return limit


def _group_of(spec: AttentionSpec, groups: Sequence[CacheGroup]) -> int:
    """The group with the layer's own window, or else the first, whose window has replaced that."""
    windows = [group.window for group in groups]
    own = Window(spec.window, sinks=0) if spec.window else windows[0]
    return windows.index(own) if own in windows else 0
