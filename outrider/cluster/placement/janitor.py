"""Removes a private Ray once its owner has gone, even by SIGKILL.

Run as a script, with Ray's folder as the argument. The owner holds the other end of standard input.
"""

import contextlib
import shutil
import sys

import psutil

MARKER = "OUTRIDER_PRIVATE_RAY"
"""Names the folder in the environment of each process of a private Ray, and of no other."""


def _marked(folder: str, owner: int) -> list[psutil.Process]:
    processes = psutil.process_iter(["environ"])
    return [p for p in processes if p.pid != owner and (p.info["environ"] or {}).get(MARKER) == folder]


def main(folder: str, owner: int) -> None:
    sys.stdin.buffer.read()
    while survivors := _marked(folder, owner):
        for process in survivors:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(survivors, timeout=0.1)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
