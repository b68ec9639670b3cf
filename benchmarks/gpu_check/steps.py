"""The steps of the check, and running one within its deadline."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import IO, NamedTuple

from benchmarks.gpu_check.results import Results
from benchmarks.gpu_check.wheels import ROOT

GRACE = 10  # seconds that an interrupted command has to say how far it got
LONGEST = 570  # seconds: the deadline of every step at toy sizes, where a few slow cores interpret the kernels
_REFRESH = 5  # seconds


class Step(NamedTuple):
    title: str
    seconds: int  # with the grace, all of them together are within 30 minutes


STEPS = {
    "tests": Step("Kernel and graph tests", 270),
    "kernels": Step("Kernel benchmarks", 210),
    "plain": Step("Plain decoding", 180),
    "model": Step("With a draft model", 260),
    "eagle": Step("With a resident EAGLE-3 head", 260),
    "separate": Step("With an EAGLE-3 head in a worker of its own", 150),
    "fp8": Step("With an FP8 KV cache and a resident EAGLE-3 head", 140),
    "deterministic": Step("With --deterministic and a draft model", 170),
}


def commands(step: str, results: Results, checkpoints: Path, toy: bool, on_gpu: bool) -> dict[str, list[str]]:
    """Python's arguments, by a name for the report."""
    size = ["--toy"] if toy else []
    if step == "tests":  # each process compiles on one core, and takes a CUDA context
        processes = f"--numprocesses={min(12, os.cpu_count() or 1)}"
        return {"pytest": ["-m", "pytest", "tests/gpu", processes, "-q", "-rfEs", "--tb=short", "-pno:cacheprovider"]}
    if step == "kernels":
        interpreter = [] if on_gpu else ["tests.support.interpreter"]
        return {name: ["-m", *interpreter, f"benchmarks.{name}", *size] for name in ("gpu_kernels", "gpu_round")}
    return {"engine": ["-m", "benchmarks.gpu_check.serving", step, str(results.path), str(checkpoints), *size]}


def run_step(
    arguments: Mapping[str, Sequence[str]],
    seconds: float,
    results: Results,
    environment: Mapping[str, str],
    refresh: Callable[[], object],
) -> None:
    """Each command has an equal share of the time that is left. `refresh` is called every few seconds."""
    started = time.monotonic()
    for index, (name, command) in enumerate(arguments.items()):
        share = (started + seconds - time.monotonic()) / (len(arguments) - index)
        status = _run([sys.executable, *command], share, results, environment, refresh)
        found = f"stopped at its deadline of {share:.0f} s" if status is None else f"exit status {status}"
        results.check(name, "runs to its end", status == 0, found)
    results.add("end", seconds=time.monotonic() - started)


def _run(
    command: Sequence[str],
    seconds: float,
    results: Results,
    environment: Mapping[str, str],
    refresh: Callable[[], object],
) -> int | None:
    """The exit status, or None at the deadline. No process of its group outlives it."""
    deadline = time.monotonic() + seconds
    process = subprocess.Popen(
        command,
        cwd=ROOT,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        process_group=0,
    )
    copying = threading.Thread(target=_copy_output, args=(process.stdout, results), daemon=True)
    copying.start()
    try:
        while (left := deadline - time.monotonic()) > 0:
            with contextlib.suppress(subprocess.TimeoutExpired):
                return process.wait(min(left, _REFRESH))
            refresh()
        process.send_signal(signal.SIGINT)  # at which pytest prints the failures so far
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(GRACE)
        return None
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        copying.join(GRACE)


def _copy_output(output: IO[bytes], results: Results) -> None:
    with output:
        for line in output:
            text = line.decode(errors="replace").rstrip()
            results.add("output", text=text)
            print(text, flush=True)
