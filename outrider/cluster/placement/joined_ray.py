"""A Ray cluster that someone else has started, and that goes on without us."""

import asyncio
import logging
import os
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from outrider.cluster.placement.ray_logs import ProcessError, silence_ray
from outrider.errors import StartupError, first_line


def join(address: str) -> None:
    if "://" in address or address == "local":
        raise StartupError(f"--ray-address takes 'auto' or the head's HOST:PORT, not {address!r}")
    os.environ.setdefault("RAY_DISABLE_FAILURE_SIGNAL_HANDLER", "1")  # it would take SIGTERM for a crash
    import ray

    silence_ray()
    try:
        ray.init(
            address=address,
            # Otherwise workers would import from this process's folders, which on their hosts may hold anything.
            job_config=ray.job_config.JobConfig(_client_job=True),
            logging_level=logging.ERROR,
            log_to_driver=False,
        )
    except Exception as error:
        raise StartupError(f"cannot join the Ray cluster at {address} from this host: {first_line(error)}") from error


@asynccontextmanager
async def joined_ray(address: str) -> AsyncIterator[None]:
    """When this process leaves, even by SIGKILL, Ray ends its actors and frees their placement groups."""
    try:
        await asyncio.to_thread(join, address)
        yield
    except ProcessError as error:
        logs = sys.modules["ray"]._private.worker.global_worker.node.get_logs_dir_path()
        raise StartupError(f"{error}; see worker-*.err and raylet.out in {logs} on its host") from error
    finally:
        if ray := sys.modules.get("ray"):
            await asyncio.to_thread(ray.shutdown)
