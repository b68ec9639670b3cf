"""A step's results: a file of JSON records, each written as soon as it is known."""

import contextlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Record = dict[str, Any]


@dataclass(frozen=True)
class Results:
    path: Path

    @classmethod
    def of(cls, step: str, folder: Path) -> "Results":
        return cls(folder / f"{step}.jsonl")

    def add(self, kind: str, **fields: object) -> None:
        """Append a record with a single write, because several processes append to the file."""
        with self.path.open("ab", buffering=0) as file:
            file.write(json.dumps({"kind": kind, **fields}).encode() + b"\n")

    def check(self, subject: str, claim: str, holds: bool | None, found: object = "") -> None:
        """None means that this machine cannot check it."""
        self.add("check", subject=subject, claim=claim, holds=holds, found=str(found))

    def read(self, kind: str) -> list[Record]:
        records = []
        for line in self.path.read_bytes().splitlines():
            with contextlib.suppress(ValueError):  # a partial line, whose writer is still running or was killed
                records.append(json.loads(line))
        return [record for record in records if record["kind"] == kind]

    @property
    def failures(self) -> list[Record]:
        return [check for check in self.read("check") if check["holds"] is False]
