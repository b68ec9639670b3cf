"""A model's abilities, as the coordinator is told them."""

from outrider.models.interface import Model
from outrider.wire.worker_pb2 import CacheKind, ResetReply


def describe(model: Model) -> ResetReply:
    pages, max_len, cache, runs_on, warnings, rank_pids, _, _ = model.abilities()
    kind = CacheKind.Value(f"CACHE_KIND_{cache.upper()}")
    return ResetReply(pages=pages, max_len=max_len, cache=kind, kernels=runs_on, warnings=warnings, rank_pids=rank_pids)
