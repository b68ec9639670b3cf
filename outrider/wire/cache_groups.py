"""A worker's cache groups, to and from its reply to a reset."""

from collections.abc import Iterable

from outrider.pages import CacheGroup, Window
from outrider.wire.worker_pb2 import ResetReply


def write_groups(groups: Iterable[CacheGroup], reply: ResetReply) -> None:
    for group in groups:
        size, sinks = group.window or (0, 0)
        reply.groups.add(size=group.size, window=size, sinks=sinks, recurrent=group.kind == "recurrent")


def read_groups(reply: ResetReply) -> list[CacheGroup]:
    """There is always at least one, and the first has pages."""
    groups = []
    for group in reply.groups:
        if group.window:
            groups.append(CacheGroup("windowed", group.size, Window(group.window, group.sinks)))
        else:
            groups.append(CacheGroup("recurrent" if group.recurrent else "full", group.size))
    return groups or [CacheGroup("full", reply.pages)]
