"""Keeping a server running on a cluster, as a detached actor that starts it again whenever it ends."""

import contextlib
import ctypes
import os
import signal
import subprocess
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from outrider.errors import StartupError

_NAME = "outrider-server"
_NAMESPACE = "outrider"
_STEADY_SECONDS = 60  # a server that ends sooner is started again more and more slowly
_PR_SET_PDEATHSIG = 1


class _Keeper:
    def __init__(self, command: Sequence[str], environment: Mapping[str, str], folder: str, log: Path) -> None:
        self._stopping = threading.Event()
        self._server: subprocess.Popen[bytes] | None = None
        self._starting = threading.Lock()
        self._thread = threading.Thread(target=self._keep, args=(command, environment, folder, log), daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """Returns when the server has drained."""
        with self._starting:
            self._stopping.set()
            if self._server:
                self._server.terminate()
        self._thread.join()

    def _keep(self, command: Sequence[str], environment: Mapping[str, str], folder: str, log: Path) -> None:
        pause, prctl = 0.0, ctypes.CDLL(None).prctl
        while not self._stopping.wait(pause):
            started = time.monotonic()
            with self._starting, log.open("ab") as output:
                if self._stopping.is_set():
                    return
                self._server = subprocess.Popen(
                    command,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    cwd=folder,
                    env=environment,
                    preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),  # so that `ray stop` ends it too
                )
            self._server.wait()
            pause = 0.5 if time.monotonic() - started > _STEADY_SECONDS else min(2 * pause + 0.5, 30)


def keep_running(command: Sequence[str], environment: Mapping[str, str]) -> Path:
    """On this host. Returns the file that gets the command's output."""
    if _find():
        raise StartupError("this cluster already has a detached server; `outrider down` stops it")
    node: Any = ray._private.worker.global_worker.node
    log = Path(node.get_logs_dir_path()) / "outrider.log"
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    keeper_class: Any = ray.remote(_Keeper)
    keeper = keeper_class.options(
        name=_NAME, namespace=_NAMESPACE, lifetime="detached", max_restarts=-1, num_cpus=0, scheduling_strategy=here
    ).remote(command, environment, os.getcwd(), log)
    ray.get(keeper.__ray_ready__.remote())
    return log


def stop_running() -> bool:
    """False if there was nothing to stop."""
    if keeper := _find():
        with contextlib.suppress(ray.exceptions.RayActorError):
            ray.get(keeper.stop.remote())
        ray.kill(keeper)
    return keeper is not None


def _find() -> Any:
    with contextlib.suppress(ValueError):
        return ray.get_actor(_NAME, _NAMESPACE)
    return None
