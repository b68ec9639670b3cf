"""Prompt files."""

import codecs
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from outrider.errors import OutriderError

BUILT_IN = Path(__file__).with_name("prompts.jsonl")


@dataclass(frozen=True)
class Prompt:
    text: str
    category: str = "other"
    request: dict[str, Any] = field(default_factory=dict)  # further fields of the request


def read_prompts(path: Path) -> list[Prompt]:
    """JSON lines with `prompt`, and optionally `category` and `request`; or, in a .txt file, a prompt a line."""
    raw = path.read_bytes()
    try:
        text = raw.decode("utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeError as error:
        raise OutriderError(f"{path} is not UTF-8: {error}") from None
    # Not splitlines, which also splits at characters that JSON strings may hold.
    lines = enumerate(text.replace("\r\n", "\n").replace("\r", "\n").split("\n"), 1)
    prompts = [
        Prompt(line) if path.suffix.lower() == ".txt" else _parse(line, f"{path}, line {number}")
        for number, line in lines
        if line.strip()
    ]
    if not prompts:
        raise OutriderError(f"{path} has no prompts")
    return prompts


def _parse(line: str, where: str) -> Prompt:
    try:
        row = json.loads(line)
    except ValueError as error:
        raise OutriderError(f"{where}: not JSON ({error}); for plain text, name the file .txt") from None
    if not isinstance(row, dict) or not isinstance(row.get("prompt"), str):
        raise OutriderError(f'{where}: expected an object with a string "prompt"')
    if not isinstance(request := row.get("request") or {}, dict):
        raise OutriderError(f'{where}: "request" must be an object')
    return Prompt(row["prompt"], str(row.get("category") or Prompt.category), request)
