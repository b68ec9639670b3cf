"""Keeping a server running on a cluster, as a detached actor that starts it again whenever it ends or freezes."""

import contextlib
import logging
import subprocess
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from outrider.cluster.placement.tether import tethered
from outrider.config import HEARTBEAT_VARIABLE
from outrider.errors import StartupError

# `outrider down` finds a server that an earlier release started by these two names, and calls its actor's `stop`.
_NAME = "outrider-server"
_NAMESPACE = "outrider"
_STEADY_SECONDS = 60  # a server that ends sooner is started again more and more slowly
_FROZEN_SECONDS = 30  # a server that sends no heartbeat for this long is killed; they start once it is ready
_POLL = 0.2  # seconds


class Program(NamedTuple):
    command: Sequence[str]
    environment: Mapping[str, str]
    folder: str
    drain_seconds: float


class _Supervisor:
    def __init__(self, program: Program, log: Path) -> None:
        self._program, self._log = program, log
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._supervise, daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """Returns when the server has drained."""
        self._stopping.set()
        self._thread.join()

    def _supervise(self) -> None:
        pause = 0.0
        while not self._stopping.wait(pause):
            started = time.monotonic()
            try:
                self._run()
            except OSError as error:
                with contextlib.suppress(OSError), self._log.open("a") as output:
                    print(f"cannot start the server: {error}", file=output)
            pause = 0.5 if time.monotonic() - started > _STEADY_SECONDS else min(2 * pause + 0.5, 30)

    def _run(self) -> None:
        program = self._program
        with self._log.open("ab") as output, tempfile.TemporaryDirectory() as folder:
            heartbeat = Path(folder) / "heartbeat"
            server = subprocess.Popen(
                tethered(program.command),  # so that `ray stop` ends it too
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd=program.folder,
                env={**program.environment, HEARTBEAT_VARIABLE: str(heartbeat)},
            )
            # The silence is counted in polls, not by the clock, so that pausing the whole host does not count.
            is_ready, silent_seconds = False, 0.0
            while server.poll() is None and not self._stopping.wait(_POLL):
                if heartbeat.exists():
                    heartbeat.unlink()
                    is_ready, silent_seconds = True, 0.0
                if is_ready:
                    silent_seconds += _POLL
                if silent_seconds > _FROZEN_SECONDS:
                    server.kill()
            server.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                server.wait(program.drain_seconds + _FROZEN_SECONDS)
            server.kill()
            server.wait()


def keep_running(program: Program) -> Path:
    """Starts the program on this host, under a supervisor. Returns the file that gets its output."""
    if _find():
        raise StartupError("this cluster already has a detached server; `outrider down` stops it")
    node: Any = ray._private.worker.global_worker.node
    log = Path(node.get_logs_dir_path()) / "outrider.log"
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    actor_class: Any = ray.remote(_Supervisor)
    supervisor = actor_class.options(
        name=_NAME, namespace=_NAMESPACE, lifetime="detached", max_restarts=-1, num_cpus=0, scheduling_strategy=here
    ).remote(program, log)
    ray.get(supervisor.__ray_ready__.remote())
    return log


def stop_running() -> bool:
    """Drains and stops the detached server. Returns False if there was none."""
    if supervisor := _find():
        with contextlib.suppress(ray.exceptions.RayActorError):
            ray.get(supervisor.stop.remote())
        ray.kill(supervisor)
    return supervisor is not None


def _find() -> Any:
    # Ray logs a traceback when it cannot import the class of an earlier release's actor, but the handle works.
    logging.getLogger("ray._private.function_manager").setLevel(logging.CRITICAL)
    with contextlib.suppress(ValueError):
        return ray.get_actor(_NAME, _NAMESPACE)
    return None
