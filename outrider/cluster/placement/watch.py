"""Noticing that Ray has failed. Workers may go on serving without it, but none can be restarted."""

import asyncio
from collections.abc import Callable, Collection
from typing import Any

import ray
from ray.exceptions import RayError

_INTERVAL = 1.0  # seconds
_VITAL_PROCESSES = {"gcs_server": "GCS", "raylet": "raylet"}


def ray_fault(node_ids: Collection[str], seconds: float) -> str | None:
    """What is wrong with Ray, on this node or on any of these. It blocks for up to `seconds`."""
    node: Any = ray._private.worker.global_worker.node
    # The processes of a private Ray are our children. The GCS would take 15 s to notice that one has died.
    exits = {kind: process.returncode for kind, process in node.dead_processes()}
    for kind, name in _VITAL_PROCESSES.items():
        if kind in exits:
            code = exits[kind]
            return f"Ray's {name} " + (f"was killed by signal {-code}" if code < 0 else f"exited with status {code}")
    try:
        known = {key.hex(): info for key, info in node.get_gcs_client().get_all_node_info(timeout=seconds).items()}
    except RayError:
        return "Ray's GCS, on the head node, is not answering"
    for node_id in (node.node_id, *node_ids):
        if node_id not in known:
            return "Ray's GCS has been restarted, and has forgotten a node"
        if (info := known[node_id]).state != info.ALIVE:
            return f"Ray has lost its raylet on {info.node_manager_hostname}"
    return None


async def watch_ray(
    node_ids: Callable[[], Collection[str]], seconds: float, report: Callable[[str | None], object]
) -> None:
    """Runs until it is cancelled. `node_ids` gives the nodes that have workers now."""
    while True:
        await asyncio.sleep(_INTERVAL)
        report(await asyncio.to_thread(ray_fault, node_ids(), seconds))
