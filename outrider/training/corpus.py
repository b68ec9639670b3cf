"""Examples with the target's hidden states at every position, on disk, and batches of them."""

import itertools
import os
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from tqdm import tqdm

from outrider.errors import OutriderError
from outrider.kernels.layout import Span
from outrider.models.interface import Model
from outrider.pages import pages_for
from outrider.training.answers import Example


class Batch(NamedTuple):
    tokens: Tensor  # [examples, positions], padded with -1
    states: Tensor  # [examples, positions, layers, hidden]
    is_answer: Tensor  # [examples, positions]

    def ahead(self, places: int) -> Tensor:
        """For each position, the token so many places after it."""
        return torch.nn.functional.pad(self.tokens, (0, places), value=-1)[:, places:]


class Corpus:
    def __init__(
        self,
        examples: Sequence[Example],
        layers: Sequence[int],
        hidden_size: int,
        path: Path,
        load: Callable[[], Model],
    ) -> None:
        """Computes the hidden states that `path` does not yet hold. `load` is called only if there are any."""
        self.examples = examples
        self._starts = [0, *itertools.accumulate(len(example.tokens) for example in examples)]
        row_bytes = len(layers) * hidden_size * torch.bfloat16.itemsize
        path.touch()
        done = sum(end * row_bytes <= path.stat().st_size for end in self._starts[1:])
        os.truncate(path, self._starts[done] * row_bytes)
        if (needed := (self._starts[-1] - self._starts[done]) * row_bytes) > shutil.disk_usage(path).free:
            raise OutriderError(f"the target's hidden states need {needed / 2**30:.1f} GiB in {path.parent}")
        if needed:
            self._record(load(), layers, path, done)
        flat = torch.from_file(str(path), size=self._starts[-1] * row_bytes // 2, dtype=torch.bfloat16)
        self._states = flat.view(-1, len(layers), hidden_size)

    def batch(self, indices: Sequence[int], device: torch.device, skips: Sequence[int] = ()) -> Batch:
        """`skips` says how many positions to drop from the start of each example."""
        tokens, states, is_answer = [], [], []
        for index, skip in itertools.zip_longest(indices, skips, fillvalue=0):
            example = self.examples[index]
            tokens.append(torch.tensor(example.tokens[skip:]))
            states.append(self._states[self._starts[index] + skip : self._starts[index + 1]])
            is_answer.append(torch.arange(skip, len(example.tokens)) >= len(example.prompt))
        return Batch(
            pad_sequence(tokens, batch_first=True, padding_value=-1).to(device),
            pad_sequence(states, batch_first=True).to(device, torch.float32),
            pad_sequence(is_answer, batch_first=True).to(device),
        )

    def _record(self, model: Model, layers: Sequence[int], path: Path, done: int) -> None:
        remaining = self.examples[done:]
        with path.open("ab") as file:
            for example in tqdm(remaining, "reading", initial=done, total=len(self.examples), disable=None):
                tokens = example.tokens
                by_layer = model.forward(tokens, [Span(range(pages_for(len(tokens))), 0, len(tokens))], [], layers)[1]
                states = torch.stack([by_layer[layer] for layer in layers], dim=1).to("cpu", torch.bfloat16)
                file.write(states.view(torch.uint8).numpy().tobytes())
