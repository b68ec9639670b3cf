"""Prompt files."""

import codecs
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from outrider.bench.columns import is_request_field
from outrider.errors import OutriderError

BUILT_IN = Path(__file__).with_name("prompts.jsonl")


@dataclass(frozen=True)
class Prompt:
    text: str
    category: str = "other"
    request: dict[str, Any] = field(default_factory=dict)  # further fields of the request
    conversation: list[Any] | None = None  # in place of the text
    unread: tuple[str, ...] = ()  # request fields beside a "prompt", which are not sent

    @property
    def messages(self) -> list[Any]:
        return self.conversation or [{"role": "user", "content": self.text}]


def read_prompts(path: Path, conversations: bool = False) -> list[Prompt]:
    """JSON lines with `prompt`, and optionally `category` and `request`; or, in a .txt file, a prompt a line.

    With `conversations`, a line may have `messages` instead, beside other fields of a chat request.
    """
    raw = path.read_bytes()
    try:
        text = raw.decode("utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeError as error:
        raise OutriderError(f"{path} is not UTF-8: {error}") from None
    # Not splitlines, which also splits at characters that JSON strings may hold.
    lines = enumerate(text.replace("\r\n", "\n").replace("\r", "\n").split("\n"), 1)
    prompts = [
        Prompt(line) if path.suffix.lower() == ".txt" else _parse(line, f"{path}, line {number}", conversations)
        for number, line in lines
        if line.strip()
    ]
    if not prompts:
        raise OutriderError(f"{path} has no prompts")
    return prompts


def _parse(line: str, where: str, conversations: bool) -> Prompt:
    try:
        row = json.loads(line)
    except ValueError as error:
        raise OutriderError(f"{where}: not JSON ({error}); for plain text, name the file .txt") from None
    row = row if isinstance(row, dict) else {}
    category = str(row.get("category") or Prompt.category)
    if not isinstance(request := row.get("request") or {}, dict):
        raise OutriderError(f'{where}: "request" must be an object')
    fields = _request_fields(row) if conversations else {}
    if isinstance(row.get("prompt"), str):
        return Prompt(row["prompt"], category, request, unread=tuple(fields))
    if not conversations:
        raise OutriderError(f'{where}: expected an object with a string "prompt"')
    messages = fields.pop("messages", None)
    if not isinstance(messages, list) or not messages or not all(isinstance(each, dict) for each in messages):
        raise OutriderError(f'{where}: expected an object with a string "prompt", or a list of objects as "messages"')
    return Prompt("", category, fields | request, messages)


def _request_fields(row: dict[str, Any]) -> dict[str, Any]:
    """Leaves out nulls, which is how tables export empty cells, and the model, which the command chooses."""
    names = (name for name in row if name not in ("prompt", "model", "category", "request"))
    return {name: row[name] for name in names if row[name] is not None and is_request_field(name)}
