"""Ray's logs, which are where a process of Ray's, or a worker, says why it died."""

import contextlib
import re
import shutil
import tempfile
from pathlib import Path

from outrider.errors import StartupError, first_line

_QUOTED_CHARACTERS = 300
_FATAL = re.compile(r"(?:Check failed|^Fatal|^[\w.]*(?:Error|Exception):|^ +what\(\):).*", re.MULTILINE)


class ProcessError(StartupError):
    """A process has died or hung, and only Ray's logs can say why."""


def silence_ray() -> None:
    """Even without `log_to_driver`, Ray prints its cluster's errors to standard output, which is the user's."""
    import ray

    ray._private.worker._worker_logs_enabled = False


def keep_logs(folder: Path, error: Exception) -> str:
    """Copy the logs out of a private Ray's folder, which is about to be removed. Returns the error's whole message."""
    message = first_line(error)
    files = [file for file in folder.glob("session_2*/logs/*") if file.is_file() and file.stat().st_size]
    if quote := _fatal_line(files):
        message += f"; {quote}"
    if files:
        with contextlib.suppress(OSError):  # a full disk may be the very cause
            kept = tempfile.mkdtemp(prefix="outrider-logs-")
            for file in files:
                shutil.copy(file, kept)
            message += f"; Ray's logs and the workers' are in {kept}"
    return message


def _fatal_line(files: list[Path]) -> str | None:
    """Quotes the last line that looks fatal, from the newest standard error log that has one."""
    for file in sorted((file for file in files if file.suffix == ".err"), key=lambda file: -file.stat().st_mtime):
        if fatal := _FATAL.findall(file.read_text(errors="replace")):
            return f"{file.stem.partition('-')[0]} wrote {fatal[-1].strip()[:_QUOTED_CHARACTERS]!r}"
    return None
