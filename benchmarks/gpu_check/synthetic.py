"""Random checkpoints whose output, and whose drafters' acceptance rate, are set by their weights alone.

The target counts: after token t it says t + 1. Its layers are random and do all their usual work, but add little to a
token's embedding, and row t + 1 of its output matrix is the embedding of t. A drafter is built in the same way, with
one row in five taken from another token. So the engine runs unchanged, and every output is known in advance.
"""

import json
import math
import random
import string
import struct
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch import Tensor
from transformers import AutoConfig, PreTrainedTokenizerFast

from benchmarks.gpu_common import LLAMA_8B

Shape = Mapping[str, int]  # the sizes in a Llama's config.json
Tensors = dict[str, Tensor]

WRONG_ONE_IN = 5
ACCEPTANCE = 1 - 1 / WRONG_ONE_IN
SCHEMA = {"type": "object", "properties": {"a": {"type": "string"}}, "required": ["a"], "additionalProperties": False}

_SPACE = "Ġ"  # in byte-level BPE
_OPENING, _CLOSING, _EOS = ["{", '"a', '":', _SPACE + '"'], '"}', "<|end|>"
_PEAK = 24  # the logit of the next token, where the others' are noise around 0
_BRANCHES = 0.3  # about how much all the layers add to an embedding of size 1
_SPARE = 1 << 16  # values in a pool beyond its largest matrix, so that no two matrices are the same


@dataclass(frozen=True)
class Sizes:
    target: Shape
    draft: Shape
    head_vocab: int
    positions: int
    batches: tuple[int, int, int]
    prompt_tokens: int
    output_tokens: int


def _shape(*sizes: int) -> Shape:
    return dict(zip(LLAMA_8B, sizes, strict=True))


# Llama-3.1-8B, Llama-3.2-1B, and the vocabulary of the published EAGLE-3 heads. The prompts are short, so that the
# largest batch has read them all long before its first request ends.
REAL = Sizes(LLAMA_8B, _shape(2048, 8192, 16, 128256, 32, 8), 32000, 131072, (1, 32, 256), 32, 128)
TOY = Sizes(_shape(128, 192, 2, 1024, 4, 2), _shape(64, 96, 1, 1024, 2, 1), 512, 512, (1, 4, 16), 8, 40)


class Synthetic:
    """The first `output_tokens` ids spell a JSON object and end. Words follow, and then the other bytes."""

    def __init__(self, sizes: Sizes, folder: Path) -> None:
        self.sizes, self._folder = sizes, folder
        self._vocab = sizes.target["vocab_size"]
        self.guided_output = list(range(sizes.output_tokens))

    def prompt(self, seed: int) -> tuple[str, list[int]]:
        """Random words, and the output that follows them without a schema."""
        rng, count = random.Random(seed), self.sizes.output_tokens
        last = rng.randrange(count, self.sizes.head_vocab - count)
        tokens = [*(rng.randrange(count, self._vocab - 256) for _ in range(self.sizes.prompt_tokens - 1)), last]
        return self.text(tokens), list(range(last + 1, last + 1 + count))

    def text(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens))

    def accepted(self, output: list[int], draft_len: int) -> int:
        """How many of its tokens come from drafts of that length. The first token and the last never do."""
        accepted = run = 0
        for token in output[1:-1]:
            run = run + 1 if run < draft_len and self._draft_sources[token] == token - 1 else 0
            accepted += run > 0
        return accepted

    def target(self) -> str:
        return self._language_model("target", self.sizes.target, np.arange(self._vocab) - 1)

    def draft_model(self) -> str:
        return self._language_model("draft", self.sizes.draft, self._draft_sources)

    def eagle_head(self) -> str:
        """Each token attends only to itself, which copies the start of its embedding to the output."""
        shape, folder, vocab = self.sizes.target, self._folder / "eagle", self.sizes.head_vocab
        hidden, heads, kv_heads = shape["hidden_size"], shape["num_attention_heads"], shape["num_key_value_heads"]
        width, layers = hidden // heads * kv_heads, shape["num_hidden_layers"]
        copy = torch.eye(width, 2 * hidden, dtype=torch.bfloat16)
        to_queries = copy.unflatten(0, (kv_heads, -1)).repeat_interleave(heads // kv_heads, 0).flatten(0, 1)
        from_queries = torch.zeros(hidden, hidden, dtype=torch.bfloat16)
        from_queries[:width] = to_queries[:, :width].T * kv_heads / heads
        tensors = (
            _layer("midlayer", shape, seed=0)
            | {
                "midlayer.self_attn.q_proj.weight": 4 * to_queries,
                "midlayer.self_attn.k_proj.weight": copy,
                "midlayer.self_attn.v_proj.weight": copy,
                "midlayer.self_attn.o_proj.weight": from_queries,
                "midlayer.hidden_norm.weight": _constant(hidden, 0.05),  # which is all that a step keeps of the last
                "fc.weight": _matrix(shape, hidden, 3 * hidden, 1, seed=0),
                "norm.weight": _constant(hidden, _PEAK / math.sqrt(hidden * width)),
                "lm_head.weight": _embeddings(shape, self._draft_sources[:vocab]),
                "d2t": torch.zeros(vocab, dtype=torch.int64),
            }
        )
        config = {"architectures": ["LlamaForCausalLMEagle3"], "model_type": "llama", **shape, "num_hidden_layers": 1}
        config |= {"draft_vocab_size": vocab, "norm_before_residual": True}
        config |= {"eagle_aux_hidden_state_layer_ids": [min(2, layers - 1), layers // 2, max(0, layers - 3)]}
        folder.mkdir(parents=True, exist_ok=True)
        _save(folder / "model.safetensors", tensors)
        (folder / "config.json").write_text(json.dumps(config))
        return str(folder)

    def _language_model(self, name: str, shape: Shape, sources: NDArray[Any]) -> str:
        """A model that predicts token t after token `sources[t]`."""
        folder, hidden = self._folder / name, shape["hidden_size"]
        if (folder / "config.json").exists():  # which is written last
            return str(folder)
        shards = [_layer(f"model.layers.{index}", shape, index) for index in range(shape["num_hidden_layers"])]
        shards.append({"model.embed_tokens.weight": _embeddings(shape, np.arange(self._vocab))})
        shards.append({"lm_head.weight": _embeddings(shape, sources)})
        shards[-1]["model.norm.weight"] = _constant(hidden, _PEAK / hidden)
        files = {f"model-{n:05}-of-{len(shards):05}.safetensors": shard for n, shard in enumerate(shards, 1)}
        folder.mkdir(parents=True, exist_ok=True)
        with ThreadPoolExecutor(8) as threads:
            list(threads.map(_save, [folder / file for file in files], shards))
        index = {"metadata": {}, "weight_map": {tensor: file for file, shard in files.items() for tensor in shard}}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
        PreTrainedTokenizerFast(tokenizer_object=self._tokenizer, eos_token=_EOS).save_pretrained(folder)
        options = {"max_position_embeddings": self.sizes.positions, "tie_word_embeddings": False, "dtype": "bfloat16"}
        options |= {"bos_token_id": None, "eos_token_id": self.guided_output[-1]}
        AutoConfig.for_model("llama", **shape, **options).save_pretrained(folder)
        return str(folder)

    @cached_property
    def _draft_sources(self) -> NDArray[Any]:
        """One token of every few in a row is wrong, so that even a short output has the stated rate."""
        sources = np.arange(self._vocab) - 1
        groups = np.arange(len(_OPENING) + 1, self.sizes.head_vocab - WRONG_ONE_IN, WRONG_ONE_IN)
        wrong = groups + np.random.default_rng(0).integers(WRONG_ONE_IN, size=len(groups))
        sources[wrong] = np.roll(sources[wrong], len(wrong) // 2)
        return sources

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        """Byte-level BPE. Each word is a space and letters, and one merge away from a shorter word."""
        merges = [(piece[0], piece[1]) for piece in (*_OPENING[1:], _CLOSING)]
        rest = sorted(set(pre_tokenizers.ByteLevel.alphabet()) - set(_OPENING))
        rng, stems, words = random.Random(0), [_SPACE], dict[str, None]()
        while len(words) < self._vocab - len(_OPENING) - len(rest) - 2:
            stem, letter = rng.choice(stems), rng.choice(string.ascii_lowercase)
            if len(stem) < 9 and stem + letter not in words:
                words[stem + letter] = None
                stems.append(stem + letter)
                merges.append((stem, letter))
        pieces = [*_OPENING, *words, *rest]
        closing = self.sizes.output_tokens - 2
        pieces[closing:closing] = [_CLOSING, _EOS]
        tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, merges))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        return tokenizer


def _layer(at: str, shape: Shape, seed: int) -> Tensors:
    hidden, inner = shape["hidden_size"], shape["intermediate_size"]
    keys = hidden // shape["num_attention_heads"] * shape["num_key_value_heads"]
    small = _BRANCHES / math.sqrt(shape["num_hidden_layers"])
    matrices = {
        "self_attn.q_proj": (hidden, hidden, 1),
        "self_attn.k_proj": (keys, hidden, 1),
        "self_attn.v_proj": (keys, hidden, 1),
        "self_attn.o_proj": (hidden, hidden, small),
        "mlp.gate_proj": (inner, hidden, 1),
        "mlp.up_proj": (inner, hidden, 1),
        "mlp.down_proj": (hidden, inner, small),
    }
    tensors = {
        name: _matrix(shape, outputs, inputs, gain, seed * len(matrices) + index)
        for index, (name, (outputs, inputs, gain)) in enumerate(matrices.items())
    }
    tensors |= {name: _constant(hidden, 1) for name in ("input_layernorm", "post_attention_layernorm")}
    return {f"{at}.{name}.weight": tensor for name, tensor in tensors.items()}


def _matrix(shape: Shape, outputs: int, inputs: int, gain: float, seed: int) -> Tensor:
    """A view of a pool of random values. Drawing eight billion of them would take a minute."""
    largest = shape["hidden_size"] * max(shape["intermediate_size"], 3 * shape["hidden_size"])
    pool = _pool(largest + _SPARE, gain / math.sqrt(inputs))
    return pool[seed * 97 % _SPARE :][: outputs * inputs].view(outputs, inputs)


@cache
def _pool(size: int, deviation: float) -> Tensor:
    return torch.empty(size).normal_(0, deviation, generator=torch.Generator().manual_seed(size)).bfloat16()


def _embeddings(shape: Shape, tokens: NDArray[Any]) -> Tensor:
    """Random rows of 1 and -1, which are nearly orthogonal. Each random byte gives eight values."""
    size = (shape["vocab_size"], shape["hidden_size"] // 8)
    codes = np.random.default_rng(1).integers(256, size=size, dtype=np.uint8)[tokens]
    signs = 1 - 2 * (torch.arange(256)[:, None] >> torch.arange(8) & 1)
    rows = signs.bfloat16().view(torch.int16).numpy().take(codes, axis=0)
    return torch.from_numpy(rows).view(torch.bfloat16).flatten(1)


def _constant(size: int, value: float) -> Tensor:
    return torch.full((size,), value, dtype=torch.bfloat16)


def _save(path: Path, tensors: Tensors) -> None:
    """Write the safetensors format by hand, because its own writer refuses tensors that share memory."""
    header, start = {}, 0
    for name, tensor in tensors.items():
        dtype = {torch.bfloat16: "BF16", torch.int64: "I64"}[tensor.dtype]
        header[name] = {"dtype": dtype, "shape": list(tensor.shape), "data_offsets": [start, start + tensor.nbytes]}
        start += tensor.nbytes
    described = json.dumps(header).encode()
    described += b" " * (-len(described) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(described)) + described)
        for tensor in tensors.values():
            file.write(tensor.contiguous().view(torch.uint8).numpy().data)
