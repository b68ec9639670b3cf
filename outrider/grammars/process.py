"""The main loop of a compiler process. It reads a vocabulary and then jobs on stdin, and answers on stdout."""

import contextlib
import os
import pickle
import resource
import signal
import sys
import traceback

import psutil

from outrider.grammars.build import GrammarBuilder
from outrider.grammars.compiler import HEADER, Outcome
from outrider.grammars.source import MAX_MESSAGE, GrammarError, GrammarSource

_MEMORY_BYTES = 4 << 30  # beyond what the process starts with


def _read() -> bytes:
    header = sys.stdin.buffer.read(HEADER.size)
    if not header:
        os._exit(0)  # the server has gone
    return sys.stdin.buffer.read(HEADER.unpack(header)[1])


def _write(outcome: Outcome, payload: bytes) -> None:
    sys.stdout.buffer.write(HEADER.pack(outcome, len(payload)) + payload)
    sys.stdout.buffer.flush()


def main(seconds: float) -> None:
    builder = GrammarBuilder(pickle.loads(_read()))
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + _MEMORY_BYTES,) * 2)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    _write(Outcome.DONE, b"")
    while True:
        job = _read()
        try:
            source = GrammarSource.decode(job)
            builder.prepare(source)
            # SIGPROF kills the process even in native code, and even if the server has gone.
            signal.setitimer(signal.ITIMER_PROF, seconds)
            _write(Outcome.DONE, pickle.dumps(builder.build(source)))
        except RecursionError:
            _write(Outcome.REFUSED, b"the grammar is too deep")
        except MemoryError:
            _write(Outcome.REFUSED, b"the grammar is too large: compiling it ran out of memory")
        except GrammarError as error:
            _write(Outcome.REFUSED, " ".join(str(error).split())[:MAX_MESSAGE].encode(errors="replace"))
        except Exception as error:  # its message may quote the request, which no log may
            frame = traceback.extract_tb(error.__traceback__)[-1]
            _write(Outcome.FAILED, f"{type(error).__name__} in {frame.name}, line {frame.lineno}".encode())
        signal.setitimer(signal.ITIMER_PROF, 0)


if __name__ == "__main__":
    main(float(sys.argv[1]))
