"""A batch's output, which is also all that is needed to resume it.

Results are in the order of the input, and each has its row's digest, so a run finds the answers of an earlier one by
reading both files side by side. It moves the earlier file aside, writes a new one, and at the end adds the answers
that it did not reach. After a kill, the next run begins with that last step.
"""

import contextlib
import fcntl
import json
import os
import shutil
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple, Self

from outrider.cli.batch.rows import Row
from outrider.errors import OutriderError

FORMAT_VERSION = 1

Result = dict[str, Any]

_ID_PREFIX = "batch_req_"
_LINE_START = f'{{"id": "{_ID_PREFIX}'.encode()


def result_id(row: Row) -> str:
    return _ID_PREFIX + row.digest


def make_result(row: Row, response: dict[str, Any] | None, code: str | None = None, problem: str = "") -> Result:
    """A line of the output: OpenAI's fields, and then Outrider's. With an error `code`, it records a failure."""
    return {
        "id": result_id(row),
        "custom_id": row.custom_id,
        "response": response,
        "error": {"code": code, "message": f"line {row.line}: {problem}"} if code else None,
        "line": row.line,
        **({"columns": row.columns} if row.columns else {}),
        "version": FORMAT_VERSION,
    }


class _Stored(NamedTuple):
    result: Result
    end: int  # the byte offset at which its line ends


def _read(path: Path) -> Generator[_Stored, None, None]:
    """Leaves out a last line that a kill has cut short. Refuses any other that is not a result."""
    end = 0
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            end += len(line)
            if not line.strip():
                continue
            if not line.endswith(b"\n") and _LINE_START.startswith(line[: len(_LINE_START)]):
                return
            try:
                result = json.loads(line)
                version, *_ = (result[name] for name in ("version", "id", "line", "response", "error"))
            except (ValueError, LookupError, TypeError, RecursionError):
                raise cannot_resume(path, f"its line {number} is not a result of `outrider batch`") from None
            if version != FORMAT_VERSION:
                raise cannot_resume(path, f"this release reads version {FORMAT_VERSION}, not {version!r}")
            yield _Stored(result, end)


def cannot_resume(path: Path, reason: str) -> OutriderError:
    return OutriderError(f"cannot resume {path}: {reason}. Choose another output, or start afresh with --overwrite.")


class EarlierAnswers:
    """The results of a file that are not failures, to be taken in order."""

    def __init__(self, stored: Iterator[_Stored]) -> None:
        self._stored = stored
        self.failures = 0  # how many failed results have been skipped so far
        self.next = self._next_answer()

    def take(self, wanted_id: str) -> Result | None:
        """Returns the next answer and moves past it, if it has this id."""
        if not self.next or self.next["id"] != wanted_id:
            return None
        taken, self.next = self.next, self._next_answer()
        return taken

    def _next_answer(self) -> Result | None:
        for result, _ in self._stored:
            if not result["error"]:
                return result
            self.failures += 1
        return None


class ResultsFile:
    """The output file, locked while it is open. Its results are left untouched until `rewriting` is entered."""

    def __init__(self, path: Path, overwrite: bool) -> None:
        self.path = path.resolve() if path.is_symlink() else path
        self._earlier_path = self.path.with_name(self.path.name + ".resuming")
        self._overwrite = overwrite
        self._files = contextlib.ExitStack()

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as self._files:
            self._file = self._open_locked()
            if self._earlier_path.exists() and not self._overwrite:
                self._append_remaining_answers()
            self._files = self._files.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._files.close()

    def earlier_answers(self) -> EarlierAnswers:
        return EarlierAnswers(iter(())) if self._overwrite else self._answers_of(self.path)

    @contextlib.contextmanager
    def rewriting(self) -> Iterator[EarlierAnswers]:
        """Starts a new file. On exit, the earlier answers that the caller has not written again are appended."""
        if self._overwrite:
            self._earlier_path.unlink(missing_ok=True)
            self._file.truncate(0)
        self.path.rename(self._earlier_path)
        self._file = self._open_locked()
        shutil.copymode(self._earlier_path, self.path)
        try:
            yield self._answers_of(self._earlier_path)
        finally:
            self._append_remaining_answers()

    def write(self, result: Result) -> None:
        self._file.write(json.dumps(result).encode() + b"\n")
        self._file.flush()

    def _answers_of(self, path: Path) -> EarlierAnswers:
        return EarlierAnswers(self._files.enter_context(contextlib.closing(_read(path))))

    def _open_locked(self) -> IO[bytes]:
        file = self._files.enter_context(self.path.open("ab"))
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise OutriderError(f"another `outrider batch` is writing {self.path}") from None
        return file

    def _append_remaining_answers(self) -> None:
        earlier, whole_bytes = self._answers_of(self._earlier_path), 0
        for stored in _read(self.path):
            earlier.take(stored.result["id"])
            whole_bytes = stored.end
        self._file.truncate(whole_bytes)
        while result := earlier.next and earlier.take(earlier.next["id"]):
            self.write(result)
        os.fsync(self._file.fileno())
        self._earlier_path.unlink()
