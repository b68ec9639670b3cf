"""Everything about a language model's checkpoint but its weights."""

import codecs
import hashlib
import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from transformers import AutoConfig, PreTrainedTokenizerBase
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_FOR_MASKED_LM_MAPPING_NAMES

from outrider.errors import StartupError
from outrider.models.architectures import native_config
from outrider.models.architectures.options import NotNativeError
from outrider.models.config import GenericConfig, ModelConfig
from outrider.models.loading.hub import Source, explained
from outrider.models.loading.inventory import check_names, check_tensors
from outrider.models.loading.settings import check_options, check_quantization, misplaced_options, unknown_options
from outrider.models.loading.tokenizer import load_tokenizer
from outrider.models.loading.weights import INDEX_FILE, SINGLE_FILE, Weights, read_index, shard_names

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Checkpoint:
    source: Source
    config: ModelConfig | GenericConfig
    tokenizer: PreTrainedTokenizerBase
    generation: Mapping[str, Any]  # generation_config.json
    eos_token_ids: frozenset[int]

    @classmethod
    def open(cls, name: str, revision: str | None = None, trusted: bool = False) -> "Checkpoint":
        return cls.at(Source.find(name, revision, trusted))

    @classmethod
    def at(cls, source: Source) -> "Checkpoint":
        described = source.read_json("config.json")
        has_defaults = (source.folder / "generation_config.json").exists()
        generation = source.read_json("generation_config.json") if has_defaults else {}
        with explained(f"cannot load {source.name}"):
            _check_encodings(source)
            config, model_config = _read_config(source, described)
            _check_weight_files(source)
        with explained(f"cannot load the tokenizer of {source.name}"):
            tokenizer = load_tokenizer(source)
        stated = [getattr(part, "eos_token_id", None) for part in (config, config.get_text_config(decoder=True))]
        listed = (generation.get("eos_token_id"), *stated, tokenizer.eos_token_id)
        eos = [token for ids in listed for token in (ids if isinstance(ids, list) else [ids]) if token is not None]
        if wrong := [token for token in eos if type(token) is not int]:
            raise StartupError(f"the eos_token_id of {source.name} must be token ids, not {wrong[0]!r}")
        checkpoint = cls(source, model_config, tokenizer, generation, frozenset(token for token in eos if token >= 0))
        if not source.on_hub:
            checkpoint.check_weights()
        return checkpoint

    @property
    def name(self) -> str:
        return self.source.name

    @property
    def folder(self) -> Path:
        return self.source.folder

    @cached_property
    def vocab_size(self) -> int:
        """Ids from here up only pad the model's matrices, and are never drawn."""
        return min(max(self.tokenizer.get_vocab().values()) + 1, self.config.vocab_size)  # ids may have gaps

    def check_weights(self) -> None:
        """The weights must be on this host."""
        with explained(f"cannot load {self.name}"):
            check_tensors(Weights(self.folder), self.config)

    def digest(self) -> str:
        """Tells versions of a model apart without reading gigabytes: its small files, and samples of the rest."""
        digest = hashlib.sha256(repr((self.config, self.generation, self.tokenizer.chat_template)).encode())
        if self.source.on_hub:  # the folder is named after the commit, and the weights may be on other hosts only
            digest.update(self.folder.name.encode())
        for shard in [] if self.source.on_hub else shard_names(self.folder):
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
        # Gemma 3's small models lack the last id, which stands for an image. A drafter can do without such tokens.
        if not set(range(self.vocab_size, target.vocab_size)) <= set(target.tokenizer.get_added_vocab().values()):
            raise StartupError(f"{self.name} embeds {self.vocab_size} tokens, but the target has {target.vocab_size}")


def _check_encodings(source: Source) -> None:
    """`transformers` cannot read these files with a byte order mark, and its errors name neither file nor cause."""
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", INDEX_FILE):
        if (path := source.folder / name).exists():
            with path.open("rb") as file:
                if file.read(3) == codecs.BOM_UTF8:
                    raise StartupError(f"its {name} starts with a byte order mark: save it as UTF-8 without one")


def _read_config(source: Source, described: Mapping[str, Any]) -> tuple[Any, ModelConfig | GenericConfig]:
    """Returns the config of `transformers`, and the one that the workers build the model from."""
    model_type, has_code = described.get("model_type"), "AutoModelForCausalLM" in (described.get("auto_map") or ())
    runs_own_code = has_code and source.trusted
    unsupported = f"the architecture {model_type!r} is not supported: it is no causal model of transformers"
    if model_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and not runs_own_code:
        hint = "; --trust-remote-code runs the checkpoint's own code" if has_code else ""
        raise StartupError(unsupported + hint)
    check_quantization(described)
    if misplaced := ", ".join(misplaced_options(described)):
        log.warning("the config.json of %s sets %s outside text_config, where it has no effect", source.name, misplaced)
    config = AutoConfig.from_pretrained(source.folder, trust_remote_code=source.trusted)
    is_encoder = model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(config, "is_decoder", False)
    if config.is_encoder_decoder or is_encoder:
        raise StartupError(unsupported)
    if runs_own_code:
        return config, GenericConfig.from_transformers(config, "it has code of its own")
    check_options(described, config)
    if has_code:
        log.warning("%s runs as a plain %s model; its own code needs --trust-remote-code", source.name, model_type)
    model_config = _native_or_generic(source, config)
    confirmed = model_config.confirmed_options if isinstance(model_config, ModelConfig) else ()
    if unknown := ", ".join(unknown_options(described, config, confirmed)):
        log.warning("the config.json of %s sets options that a %s model lacks: %s", source.name, model_type, unknown)
    return config, model_config


def _native_or_generic(source: Source, config: Any) -> ModelConfig | GenericConfig:
    try:
        return native_config(config)
    except NotNativeError as reason:
        log.warning("%s runs on transformers, one request at a time: %s", source.name, reason)
        return GenericConfig.from_transformers(config, str(reason))


def _check_weight_files(source: Source) -> None:
    """Looks only at file and tensor names, so that nothing has to be downloaded."""
    files, shards = [file for file in source.files if "/" not in file], shard_names(source.folder)
    if SINGLE_FILE in files and SINGLE_FILE not in shards:
        raise StartupError(f"it has both {SINGLE_FILE} and a {INDEX_FILE} of other files: remove the stale one")
    others = [file for file in files if file.endswith((".safetensors", ".bin", ".pt", ".pth")) and file not in shards]
    if others and shards == [SINGLE_FILE] and SINGLE_FILE not in files:
        raise StartupError(f"its weights must be in {SINGLE_FILE} or listed in {INDEX_FILE}, but it has {others[0]}")
    check_names(read_index(source.folder))
    # Mistral ships the same weights again, under the names of its own code.
    if stray := [file for file in others if file.endswith(".safetensors") and not file.startswith("consolidated")]:
        log.warning("%s has weight files that are not part of the model: %s", source.name, ", ".join(stray))
