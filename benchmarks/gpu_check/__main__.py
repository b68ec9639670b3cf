"""Run the check's steps, and keep report.md up to date with every result in the folder.

This process imports only the standard library: the wheels that its children need may not be installed yet.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from benchmarks.gpu_check import wheels
from benchmarks.gpu_check.report import TOY_NOTICE, write_report
from benchmarks.gpu_check.results import Results
from benchmarks.gpu_check.steps import LONGEST, STEPS, commands, run_step


def run(steps: Sequence[str], folder: Path, scratch: Path, toy: bool, deadline: float | None) -> None:
    installed = wheels.install(wheels.FOLDER, scratch / "site")
    paths = [str(wheels.ROOT), str(scratch / "site"), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"}
    probe = [sys.executable, "-m", "benchmarks.gpu_check.machine"]
    described = subprocess.check_output(probe, cwd=wheels.ROOT, env=environment, timeout=LONGEST)
    machine = json.loads(described.splitlines()[-1]) | {"Wheels": installed}
    on_gpu = machine["GPU"] != "none"
    toy = toy or not on_gpu
    print(f"GPU: {machine['GPU']}. {TOY_NOTICE if toy else ''}", flush=True)

    for step in steps:
        results, seconds = Results.of(step, folder), deadline or (LONGEST if toy else STEPS[step].seconds)
        print(f"== {step}, within {seconds:.0f} s", flush=True)
        results.path.unlink(missing_ok=True)
        results.add("start", machine=machine, toy=toy)
        arguments = commands(step, results, scratch / "checkpoints", toy, on_gpu)
        run_step(arguments, seconds, results, environment, partial(write_report, folder))
        write_report(folder)
        for failure in results.failures:
            print("FAILED {subject}: {claim}: {found}".format(**failure), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__.partition("\n")[0])
    parser.add_argument("steps", nargs="*", help=f"of {', '.join(STEPS)}; all by default; `report` runs none")
    parser.add_argument("--results", type=Path, default=Path("build/gpu-check"), help="the folder to write to")
    parser.add_argument("--toy", action="store_true", help="use toy sizes even on a GPU")
    parser.add_argument("--deadline", type=float, help="seconds for each step, instead of its own")
    args = parser.parse_args()
    if unknown := set(args.steps) - {*STEPS, "report"}:
        parser.error(f"there is no step {min(unknown)!r}: choose from {', '.join(STEPS)} and report")
    steps, folder = [step for step in args.steps or STEPS if step != "report"], args.results.resolve()
    folder.mkdir(parents=True, exist_ok=True)

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the step is ended and the report written
    try:
        if steps:
            with tempfile.TemporaryDirectory(prefix="outrider-gpu-check-") as scratch:
                run(steps, folder, Path(scratch), args.toy, args.deadline)
    except KeyboardInterrupt:
        sys.exit("interrupted")
    finally:
        print(f"the report is {write_report(folder)}")
    if failed := [step for step in steps if Results.of(step, folder).failures]:
        sys.exit(f"these steps failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
