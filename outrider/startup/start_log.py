"""Logging the phases of a start, so that a slow one shows what it is waiting for."""

import logging
import sys
import threading
import time
from typing import Self

from tqdm import tqdm

log = logging.getLogger("outrider.start")

_REPEAT_SECONDS = 10.0  # doubled with each repetition of a phase
_LONGEST_SILENCE = 60.0


class StartLog:
    """Logs each phase as it begins, and again now and then. A thread repeats it, since imports block the event loop."""

    def __init__(self, phase: str, repeat_seconds: float = _REPEAT_SECONDS) -> None:
        self._repeat_seconds = repeat_seconds
        self._changed = threading.Condition()
        self._phase, self._began, self._ended = "", 0.0, False
        self.report(phase)

    def report(self, phase: str) -> None:
        """A phase that differs only in its trailing parentheses, such as a percentage, is not logged as a new one."""
        with self._changed:
            earlier, self._phase = self._phase, phase
            if phase.partition(" (")[0] != earlier.partition(" (")[0]:
                self._began = time.monotonic()
                _write(phase)
                self._changed.notify()

    def __enter__(self) -> Self:
        threading.Thread(target=self._repeat, name="outrider-start-log", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self._ended = True
            self._changed.notify()

    def _repeat(self) -> None:
        pause = self._repeat_seconds
        with self._changed:
            while not self._ended:
                if self._changed.wait(pause):
                    pause = self._repeat_seconds
                elif not self._ended:
                    _write(f"{self._phase}, {time.monotonic() - self._began:.0f} s so far")
                    pause = min(2 * pause, _LONGEST_SILENCE)


def _write(line: str) -> None:
    if log.isEnabledFor(logging.INFO):
        with tqdm.external_write_mode(sys.stderr):  # above a terminal's progress bars, not through them
            log.info("%s", line)
