"""A model's abilities, as the coordinator is told them."""

from outrider.models.interface import Model
from outrider.wire.cache_groups import write_groups
from outrider.wire.worker_pb2 import CacheKind, ResetReply


def describe(model: Model) -> ResetReply:
    abilities = model.abilities()
    reply = ResetReply(
        pages=abilities.pages,
        max_len=abilities.max_len,
        cache=CacheKind.Value(f"CACHE_KIND_{abilities.cache.upper()}"),
        kernels=abilities.runs_on,
        warnings=abilities.warnings,
        rank_pids=abilities.rank_pids,
    )
    write_groups(abilities.groups, reply)
    return reply
