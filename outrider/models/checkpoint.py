"""Finding a model by hub name or folder, and reading everything about it but its weights."""

import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, snapshot_download
from huggingface_hub.errors import GatedRepoError
from tqdm.auto import tqdm
from transformers import AutoConfig, AutoTokenizer, PreTrainedTokenizerBase

from outrider.errors import StartupError, first_line
from outrider.models.config import ModelConfig, check_architecture
from outrider.models.weights import shard_names

_SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]


class _BriefBar(tqdm):  # type: ignore[type-arg]
    """Shown only on a terminal, and only if there turns out to be something to wait for."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs.pop("name", None)
        kwargs.update(disable=None, delay=1, leave=False)
        super().__init__(*args, **kwargs)


@contextmanager
def _explained(action: str) -> Iterator[None]:
    """The hub and `transformers` raise errors of many types and many lines."""
    try:
        yield
    except GatedRepoError as error:
        raise StartupError(f"{action}: it is gated; accept its licence and run `hf auth login`") from error
    except Exception as error:
        raise StartupError(f"{action}: {first_line(error)}") from error


def _read_json(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_bytes()))


@dataclass(frozen=True)
class Checkpoint:
    name: str
    folder: Path
    config: ModelConfig
    tokenizer: PreTrainedTokenizerBase
    generation: Mapping[str, Any]  # generation_config.json
    eos_token_ids: frozenset[int]
    on_hub: bool

    @classmethod
    def open(cls, name: str, revision: str | None = None) -> "Checkpoint":
        """Downloads no weights, so that a model that cannot be served is refused at once."""
        folder = Path(name).expanduser()
        on_hub = not folder.is_dir()
        if on_hub:
            with _explained(f"{name} is neither a folder nor a model that the Hugging Face Hub offers"):
                found = snapshot_download(
                    name, revision=revision, allow_patterns=_SMALL_FILES, ignore_patterns="*/*", tqdm_class=_BriefBar
                )
            folder = Path(found)
        with _explained(f"cannot load {name}"):
            check_architecture(_read_json(folder / "config.json").get("model_type"))
            config = AutoConfig.from_pretrained(folder)
            model_config = ModelConfig.from_transformers(config)
            generation_file = folder / "generation_config.json"
            generation = _read_json(generation_file) if generation_file.exists() else {}
        with _explained(f"cannot load the tokenizer of {name}"):
            if not any((folder / file).exists() for file in ("tokenizer.json", "tokenizer.model", "vocab.json")):
                raise StartupError("there is no tokenizer.json")  # transformers would make up an empty one
            tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        listed = (generation.get("eos_token_id"), config.eos_token_id, tokenizer.eos_token_id)
        eos = {token for ids in listed for token in (ids if isinstance(ids, list) else [ids]) if token is not None}
        return cls(name, folder.absolute(), model_config, tokenizer, generation, frozenset(eos), on_hub)

    @property
    def vocab_size(self) -> int:
        """Ids from here up only pad the model's matrices, and are never drawn."""
        return min(len(self.tokenizer), self.config.vocab_size)

    def download_weights(self) -> None:
        if self.on_hub:
            with _explained(f"cannot download the safetensors weights of {self.name}"):
                for shard in shard_names(self.folder):
                    if not (self.folder / shard).exists():
                        hf_hub_download(self.name, shard, revision=self.folder.name)

    def digest(self) -> str:
        """Tells versions of a model apart without reading gigabytes: its small files, and samples of the rest."""
        digest = hashlib.sha256(repr((self.config, self.generation, self.tokenizer.chat_template)).encode())
        for shard in shard_names(self.folder):
            with (self.folder / shard).open("rb") as file:
                size = file.seek(0, os.SEEK_END)
                for offset in range(0, size, max(4096, size // 256)):
                    digest.update(os.pread(file.fileno(), 4096, offset))
        return digest.hexdigest()

    def check_drafts_for(self, target: "Checkpoint") -> None:
        ours, theirs = self.tokenizer.get_vocab(), target.tokenizer.get_vocab()
        if ours != theirs:
            token = min(ours.items() ^ theirs.items(), key=lambda item: (item[1], item[0]))[0]
            raise StartupError(
                f"the tokenizers of {self.name} and {target.name} differ: the id of {token!r} is "
                f"{ours.get(token, 'missing')} in the drafter's and {theirs.get(token, 'missing')} in the target's"
            )
        if self.vocab_size < target.vocab_size:
            raise StartupError(f"{self.name} embeds {self.vocab_size} tokens, but the target has {target.vocab_size}")
