"""A Ray of our own, which stays on loopback and leaves nothing behind."""

import asyncio
import functools
import importlib
import logging
import os
import secrets
import signal
import site
import socket
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path
from typing import Any

from outrider.cluster.placement import janitor
from outrider.cluster.placement.ray_agents import agents_not_awaited
from outrider.cluster.placement.ray_logs import ProcessError, keep_logs, silence_ray
from outrider.cluster.placement.tether import tethered
from outrider.errors import OutriderError, RequestError, StartupError, first_line

_LONGEST_TEMP_PATH = 16  # Ray adds some 70 characters, and a Unix socket's path may have 103


@contextmanager
def _environment(changes: Mapping[str, str]) -> Iterator[None]:
    before = dict(os.environ)
    os.environ.update(changes)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


@contextmanager
def _without_forking() -> Iterator[None]:
    """Wraps `ray.init`. What its `preexec_fn` does for each process is done here in other ways: `tether` says why."""
    services: Any = importlib.import_module("ray._private.services")
    real = services.ConsolePopen

    def popen(command: list[str], **options: Any) -> Any:
        return real(tethered(command), **options | {"preexec_fn": None})

    if sys.platform == "linux":
        services.ConsolePopen = popen
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})  # children inherit it, and so ignore Ctrl-C
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        services.ConsolePopen = real


@functools.cache
def _auth_token() -> str:
    """Ray reads it once in a process, so every private Ray of this one must have the same."""
    return secrets.token_hex(32)


def _start(folder: Path, port_holder: socket.socket) -> None:
    # Unless its home has this file, Ray asks the metadata addresses of three clouds where it is running,
    # even with usage statistics off.
    (folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    settings = {
        janitor.MARKER: str(folder),
        "HOME": str(folder),
        "PYTHONUSERBASE": site.getuserbase(),  # packages that are installed under the real home
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        "TRITON_CACHE_DIR": os.environ.get("TRITON_CACHE_DIR", str(Path.home() / ".triton" / "cache")),
        "SPT_NOENV": "1",  # setting a process title must not overwrite the marker
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this is what keeps Ray on loopback
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": _auth_token(),
        "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",  # it would take SIGTERM for a crash
        "RAY_memory_monitor_refresh_ms": "0",  # it would kill workers for what other programs use
        "RAY_worker_niceness": "0",  # at the default of 15, any other program would starve them
        "RAY_ENABLE_AUTO_CONNECT": "0",  # or a call that comes after the shutdown would start a plain Ray
        "RAY_gcs_server_port_wait_time_s": "120",  # these three allow a busy machine only 30 to 60 s
        "RAY_agent_register_timeout_ms": "600000",
        "RAY_worker_register_timeout_seconds": "600",
        "no_proxy": "127.0.0.1,localhost",
    }
    with _environment(settings):
        import ray  # it reads some of these settings on import

        if ray.is_initialized() or ray._private.ray_constants.ENABLE_RAY_CLUSTER:
            raise StartupError("Outrider starts a private Ray, and cannot in a process that already uses Ray")
        silence_ray()
        with agents_not_awaited(port_holder), _without_forking():
            ray.init(
                address="local",
                num_cpus=0,  # workers reserve none, and Ray would start an idle process for each
                # Otherwise workers would import from the current folder first, whatever happens to be in it.
                job_config=ray.job_config.JobConfig(_client_job=True),
                include_dashboard=False,
                object_store_memory=80 << 20,  # near the minimum: Outrider stores no objects
                logging_level=logging.ERROR,
                log_to_driver=False,
                _node_ip_address="127.0.0.1",
                _temp_dir=str(folder),
            )


def _stop(janitor_process: subprocess.Popen[bytes]) -> None:
    try:
        if ray := sys.modules.get("ray"):
            ray.shutdown()
    finally:
        janitor_process.communicate()


@asynccontextmanager
async def private_ray() -> AsyncIterator[None]:
    short = len(tempfile.gettempdir()) <= _LONGEST_TEMP_PATH
    folder = tempfile.mkdtemp(prefix="outr-", dir=None if short else "/tmp")
    command = [sys.executable, "-P", janitor.__file__, folder, str(os.getpid())]
    janitor_process = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)  # noqa: ASYNC220
    loop = asyncio.get_running_loop()
    # Linux kills Ray's processes when the thread that started them ends, so they get one that lasts.
    with ThreadPoolExecutor(1, "private-ray") as thread, socket.socket() as port_holder:
        try:
            try:
                await loop.run_in_executor(thread, _start, Path(folder), port_holder)
            except Exception as error:
                raise ProcessError(f"cannot start Ray: {first_line(error)}") from error
            yield
        except ProcessError as error:
            raise StartupError(keep_logs(Path(folder), error)) from error
        except OutriderError as error:
            if isinstance(error, StartupError | RequestError):  # these name their own causes
                raise
            raise OutriderError(keep_logs(Path(folder), error)) from error
        finally:
            await loop.run_in_executor(thread, _stop, janitor_process)
