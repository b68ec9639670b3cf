"""Finding a checkpoint's files, in a folder or on the Hugging Face Hub."""

import json
import re
import socket
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, list_repo_files, snapshot_download
from huggingface_hub.errors import GatedRepoError
from tqdm.auto import tqdm

from outrider.errors import StartupError, first_line
from outrider.models.loading.formats import check_adapter_format, check_format, gguf_error
from outrider.models.loading.weights import shard_names

_SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]
_GGUF_NAME = re.compile(r".*(\.gguf|gguf:\w+)", re.IGNORECASE)  # a file, or llama.cpp's REPOSITORY:TYPE


class _BriefBar(tqdm):  # type: ignore[type-arg]
    """Shown only on a terminal, and only if there turns out to be something to wait for."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs.pop("name", None)
        kwargs.update(disable=None, delay=1, leave=False)
        super().__init__(*args, **kwargs)


@contextmanager
def explained(action: str) -> Iterator[None]:
    """Turns the many kinds of error that the hub and `transformers` raise into a one-line StartupError."""
    try:
        yield
    except GatedRepoError as error:
        raise StartupError(f"{action}: it is gated; accept its licence and run `hf auth login`") from error
    except Exception as error:
        raise StartupError(f"{action}: {first_line(error)}") from error


def _local_files(folder: Path) -> tuple[str, ...]:
    """Lists the first level of subfolders too, where GGUF repositories keep each of their types."""
    paths = [*folder.glob("*"), *folder.glob("*/*")]
    return tuple(sorted(path.relative_to(folder).as_posix() for path in paths))


def _download_small_files(name: str, revision: str | None, patterns: Collection[str]) -> tuple[Path, tuple[str, ...]]:
    """Returns the folder, and the names of all the repository's files."""
    folder = Path(
        snapshot_download(
            name, revision=revision, allow_patterns=list(patterns), ignore_patterns="*/*", tqdm_class=_BriefBar
        )
    )
    files = _local_files(folder)
    with suppress(Exception):  # if the hub cannot be reached, only the cached files are known
        files = tuple(list_repo_files(name, revision=folder.name))
    for file in files:
        if file.startswith("additional_chat_templates/"):
            hf_hub_download(name, file, revision=folder.name)
    return folder, files


@dataclass(frozen=True)
class Source:
    """Where a checkpoint's files are. For one on the hub, `folder` is in the cache, and is named after the commit."""

    name: str
    folder: Path
    on_hub: bool
    trusted: bool = False  # its code may be run
    files: tuple[str, ...] = ()  # all that it has, downloaded or not
    is_adapter: bool = False

    @classmethod
    def find(cls, name: str, revision: str | None = None, trusted: bool = False, is_adapter: bool = False) -> "Source":
        """Downloads no weights, so that a model that cannot be served is refused at once."""
        path = Path(name).expanduser()
        if path.is_dir():
            source = cls(name, path.absolute(), False, trusted, _local_files(path), is_adapter)
        elif _GGUF_NAME.fullmatch(name):
            raise gguf_error(name)
        elif path.is_file():
            contents = "the adapter's files" if is_adapter else "a checkpoint's config.json and weights"
            raise StartupError(f"{name} is a file: give the folder that holds {contents}")
        else:
            kind = "an adapter" if is_adapter else "a model"
            with explained(f"{name} is neither a folder nor {kind} that the Hugging Face Hub offers"):
                patterns = [*_SMALL_FILES, "*.py"] if trusted else _SMALL_FILES
                folder, files = _download_small_files(name, revision, patterns)
            source = cls(name, folder, True, trusted, files, is_adapter)
        if is_adapter:
            check_adapter_format(name, source.files)
        else:
            check_format(name, source.folder, source.files)
        return source

    def here(self) -> "Source":
        """Finds the same files on this host, which may not be the one that first found them."""
        if self.on_hub:  # even if the folder is here, since it may be incomplete
            return self.find(self.name, self.folder.name, self.trusted, self.is_adapter)
        if not self.folder.is_dir():
            raise StartupError(f"{socket.gethostname()} has no folder {self.folder}; copy it there, or use a hub name")
        return self

    @property
    def has_tokenizer(self) -> bool:
        return any((self.folder / file).exists() for file in ("tokenizer.json", "tokenizer.model", "vocab.json"))

    def read_json(self, file: str) -> dict[str, Any]:
        if not (self.folder / file).exists():
            raise StartupError(f"{self.name} has no {file}: it is not a checkpoint in the Hugging Face format")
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
