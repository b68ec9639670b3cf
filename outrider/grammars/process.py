"""A compiler's process. It reads a vocabulary and then jobs from standard input, and answers on standard output."""

import contextlib
import json
import os
import pickle
import resource
import signal
import sys

import psutil

from outrider.grammars.build import Builder, explain
from outrider.grammars.compiler import HEADER

_MEMORY_BYTES = 4 << 30  # beyond what the process starts with


def _read() -> bytes:
    header = sys.stdin.buffer.read(HEADER.size)
    if not header:
        os._exit(0)  # the server has gone
    return sys.stdin.buffer.read(HEADER.unpack(header)[1])


def _write(succeeded: bool, payload: bytes) -> None:
    sys.stdout.buffer.write(HEADER.pack(succeeded, len(payload)) + payload)
    sys.stdout.buffer.flush()


def main(seconds: float) -> None:
    builder = Builder(pickle.loads(_read()))
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + _MEMORY_BYTES,) * 2)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    _write(True, b"")
    while True:
        job = _read()
        signal.setitimer(signal.ITIMER_PROF, seconds)  # its signal kills, even in native code with the server gone
        try:
            _write(True, builder.build(json.loads(job)))
        except RecursionError:
            _write(False, b"the grammar is too deep")
        except MemoryError:
            _write(False, b"the grammar is too large: compiling it ran out of memory")
        except Exception as error:  # xgrammar raises many kinds, and each is the grammar's fault
            _write(False, explain(error).encode(errors="replace"))


if __name__ == "__main__":
    main(float(sys.argv[1]))
