"""Running a batch: rows are answered concurrently, and written in order."""

import asyncio
from collections import deque

import httpx

from outrider.cli.batch.progress import Progress
from outrider.cli.batch.results import EarlierAnswers, Result, ResultsFile, cannot_resume, make_result, result_id
from outrider.cli.batch.rows import Row, RowReader
from outrider.cli.batch.servers import LocalEngine, RunningServer, answer
from outrider.errors import OutriderError

_BACKLOG = 16  # the results that may wait for a slower one before them, as a multiple of the concurrency


class Job:
    def __init__(self, rows: RowReader, results: ResultsFile) -> None:
        """Reads both files through, so that what is wrong with either is found before a model is loaded."""
        self._rows, self._results = rows, results
        self.progress = Progress()
        self._unwritten: deque[asyncio.Future[Result]] = deque()  # in the order of the input
        self._is_up_to_date = True  # the existing output has no failures, and its line numbers are right
        self._check_files()

    async def run(self, server: LocalEngine | RunningServer, concurrency: int | None) -> None:
        if self.progress.kept == self.progress.rows and self._is_up_to_date:
            self.progress.summarize()
            return
        async with server.connect() as http:
            with self._results.rewriting() as earlier, self.progress.showing():
                try:
                    await self._answer_all(http, earlier, concurrency or server.concurrency)
                finally:
                    await self._write_what_is_finished()

    def _check_files(self) -> None:
        progress, earlier, path = self.progress, self._results.earlier_answers(), self._rows.path
        bad_rows, first_problem = 0, ""
        for row in self._rows:
            progress.rows += 1
            if row.problem:
                bad_rows += 1
                first_problem = first_problem or f"; line {row.line}: {row.problem}"
                continue
            if kept := earlier.take(result_id(row)):
                progress.kept += 1
                self._is_up_to_date &= kept["line"] == row.line
            if row.replaced_model:
                progress.note(f"rows that name {row.replaced_model} are answered by {self._rows.models[0]}")
            for name in row.columns:
                progress.note(f'"{name}" is not a request field, so it is only copied to the results')
        if bad_rows == progress.rows:
            raise OutriderError(f"{path} has no line that is a request{first_problem}")
        if earlier.next:
            cause = f"its answer to line {earlier.next['line']} is for another row, model or flags than {path} has now"
            raise cannot_resume(self._results.path, cause)
        self._is_up_to_date &= not earlier.failures

    async def _answer_all(self, http: httpx.AsyncClient, earlier: EarlierAnswers, concurrency: int) -> None:
        in_flight: set[asyncio.Task[Result]] = set()

        async def wait_for_one() -> None:
            finished, _ = await asyncio.wait(in_flight, return_when=asyncio.FIRST_COMPLETED)
            in_flight.difference_update(finished)
            for task in finished:
                task.result()  # a server that has failed ends the run at once

        for row in self._rows:
            if known := self._known_result(row, earlier):
                self._unwritten.append(asyncio.get_running_loop().create_future())
                self._unwritten[-1].set_result(known)
            else:
                in_flight.add(task := asyncio.create_task(self._answer(http, row)))
                self._unwritten.append(task)
            self._write_ready_results()
            while len(in_flight) >= concurrency or len(self._unwritten) >= _BACKLOG * concurrency:
                await wait_for_one()
                self._write_ready_results()
            await asyncio.sleep(0)  # lets signal handlers run while earlier answers are copied
        while in_flight:
            await wait_for_one()
            self._write_ready_results()

    def _known_result(self, row: Row, earlier: EarlierAnswers) -> Result | None:
        if row.problem:
            self.progress.count(failure := make_result(row, None, "invalid_row", row.problem))
            return failure
        kept = earlier.take(result_id(row))
        return kept | {"line": row.line} if kept else None

    async def _answer(self, http: httpx.AsyncClient, row: Row) -> Result:
        self.progress.count(result := await answer(http, row))
        return result

    def _write_ready_results(self) -> None:
        while self._unwritten and self._unwritten[0].done():
            self._results.write(self._unwritten.popleft().result())

    async def _write_what_is_finished(self) -> None:
        """Saves the finished results of a run that is cut short. The next run fills the gaps between them."""
        for future in self._unwritten:
            future.cancel()
        for outcome in await asyncio.gather(*self._unwritten, return_exceptions=True):
            if not isinstance(outcome, BaseException):
                self._results.write(outcome)
