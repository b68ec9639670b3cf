"""Finding a checkpoint's files, in a folder or on the Hugging Face Hub."""

import json
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, snapshot_download
from huggingface_hub.errors import GatedRepoError
from tqdm.auto import tqdm

from outrider.errors import StartupError, first_line
from outrider.models.weights import shard_names

_SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]


class _BriefBar(tqdm):  # type: ignore[type-arg]
    """Shown only on a terminal, and only if there turns out to be something to wait for."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs.pop("name", None)
        kwargs.update(disable=None, delay=1, leave=False)
        super().__init__(*args, **kwargs)


@contextmanager
def explained(action: str) -> Iterator[None]:
    """The hub and `transformers` raise errors of many types and many lines."""
    try:
        yield
    except GatedRepoError as error:
        raise StartupError(f"{action}: it is gated; accept its licence and run `hf auth login`") from error
    except Exception as error:
        raise StartupError(f"{action}: {first_line(error)}") from error


@dataclass(frozen=True)
class Source:
    name: str
    folder: Path
    on_hub: bool
    trusted: bool = False  # its code may be run

    @classmethod
    def find(cls, name: str, revision: str | None = None, trusted: bool = False) -> "Source":
        """Downloads no weights, so that a model that cannot be served is refused at once."""
        if (folder := Path(name).expanduser()).is_dir():
            return cls(name, folder.absolute(), False, trusted)
        with explained(f"{name} is neither a folder nor a model that the Hugging Face Hub offers"):
            patterns = [*_SMALL_FILES, *["*.py"] * trusted]
            found = snapshot_download(
                name, revision=revision, allow_patterns=patterns, ignore_patterns="*/*", tqdm_class=_BriefBar
            )
        return cls(name, Path(found), True, trusted)

    def here(self) -> "Source":
        """The same files, on a host that may not be the one that found them."""
        if self.on_hub:  # even if the folder is here, since it may be incomplete
            return self.find(self.name, self.folder.name, self.trusted)
        if not self.folder.is_dir():
            raise StartupError(f"{socket.gethostname()} has no folder {self.folder}; copy it there, or use a hub name")
        return self

    @property
    def has_tokenizer(self) -> bool:
        return any((self.folder / file).exists() for file in ("tokenizer.json", "tokenizer.model", "vocab.json"))

    def read_json(self, file: str) -> dict[str, Any]:
        with explained(f"cannot read the {file} of {self.name}"):
            return dict(json.loads((self.folder / file).read_bytes()))

    def fetch(self, file: str) -> Path:
        if self.on_hub and not (self.folder / file).exists():
            hf_hub_download(self.name, file, revision=self.folder.name)
        return self.folder / file

    def fetch_weights(self) -> None:
        with explained(f"cannot download the safetensors weights of {self.name}"):
            for shard in shard_names(self.folder):
                self.fetch(shard)
