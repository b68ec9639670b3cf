"""Starts a program that Linux kills when the thread that started it ends.

Run as a script, with the program's command as the arguments. It stands in for a `preexec_fn`, with which Python forks
in full. That runs gRPC's fork handlers, which restart its poller in the child, and the poller aborts if the child
closes its files before it reaches `exec`: on a busy machine, one time in three. Without one, Python uses `vfork`.
"""

import ctypes
import os
import signal
import sys
from collections.abc import Sequence

_PR_SET_PDEATHSIG = 1


def tethered(command: Sequence[str]) -> list[str]:
    """The program keeps the process id that this command gets."""
    return [sys.executable, "-I", "-S", __file__, *command]


def main(command: list[str]) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.execvp(command[0], command)


if __name__ == "__main__":
    main(sys.argv[1:])
