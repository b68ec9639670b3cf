"""What a batch tells its user, all on standard error."""

import asyncio
import contextlib
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Iterator

from tqdm import tqdm

from outrider.cli.batch.results import Result
from outrider.cli.figures import printable

_MOST_SHOWN = 20  # of failures, of notes and of warnings; the output file has them all
_LOG_SECONDS = 30  # between the lines that stand in for the bar, where there is no terminal


class Progress:
    def __init__(self) -> None:
        self.rows = self.kept = self.answered = self.failed = 0
        self._notes: defaultdict[str, set[str]] = defaultdict(set)  # by kind
        self._sums: Counter[str] = Counter()
        self._started = time.monotonic()
        self._bar = tqdm(disable=True)

    def note(self, text: str, kind: str = "note") -> None:
        """Prints the text, unless it has been printed before."""
        shown = self._notes[kind]
        if text not in shown and len(shown) < _MOST_SHOWN:
            shown.add(text)
            _say(f"{kind}: {text}")

    def count(self, result: Result) -> None:
        self._bar.update()
        if result["error"]:
            self.failed += 1
            if self.failed <= _MOST_SHOWN:
                _say(result["error"]["message"])
            return
        self.answered += 1
        body = result["response"]["body"]
        usage, speculation = body.get("usage") or {}, body.get("speculation") or {}
        self._sums["output"] += usage.get("completion_tokens") or usage.get("output_tokens") or 0
        self._sums.update({name: speculation.get(name, 0) for name in ("passes", "tokens", "forced")})
        for warning in body.get("warnings") or ():
            self.note(str(warning), "warning")

    @contextlib.contextmanager
    def showing(self) -> Iterator[None]:
        """Shows progress, and a summary at the end, even of a failed run. Needs a running event loop."""
        self._started = time.monotonic()
        self._bar = tqdm(total=self.rows, initial=self.kept, unit="row", leave=False, disable=None)
        logging = asyncio.create_task(self._keep_logging())
        try:
            yield
        finally:
            logging.cancel()
            self._bar.close()
            self.summarize()

    def summarize(self) -> None:
        _say(self._summary())

    def _summary(self) -> str:
        counts = f"{self.kept + self.answered} of {self.rows} rows answered"
        if self.kept:
            counts += f" ({self.kept} of them earlier)"
        if self.failed:
            counts += f", {self.failed} failed"
        if not self.answered:
            return counts
        sums, seconds = self._sums, time.monotonic() - self._started
        figures = [f"{sums['output']} tokens in {seconds:.1f} s"]
        if sums["passes"]:
            figures.append(f"{sums['tokens'] / sums['passes']:.2f} a pass of the target")
        if sums["forced"]:
            figures.append(f"or {(sums['tokens'] - sums['forced']) / sums['passes']:.2f} without the forced ones")
        return f"{counts}; {', '.join(figures)}"

    async def _keep_logging(self) -> None:
        while self._bar.disable:
            await asyncio.sleep(_LOG_SECONDS)
            self.summarize()


def _say(text: str) -> None:
    tqdm.write(printable(text), sys.stderr)
