"""The native model: an embedding, layers that are lists of instructions, and an output head."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from outrider.kernels.interface import Kernels, Mover, StepSpec
from outrider.kernels.layout import Layout, Span
from outrider.kernels.operations import DeltaNet, ExpertsSpec
from outrider.kernels.program import HIDDEN, Instruction, Operation, first_values, layout_name, run
from outrider.kernels.reference.linear import copy_norm, rms_norm
from outrider.kernels.transfer import upload_packed
from outrider.kernels.weights import WeightFormat
from outrider.models.blocks.base import Instructions
from outrider.models.blocks.loader import Loader, Tensors
from outrider.models.building import OperationBuilder
from outrider.models.cache_groups import assign_group
from outrider.models.calibration import Calibration
from outrider.models.config import ModelConfig, model_prefix
from outrider.models.interface import Abilities, Indices, Moves, Output
from outrider.models.parallel.slicing import RankSlice
from outrider.models.weight_counts import count_weights
from outrider.pages import CacheGroup


class Transformer:
    """Owns its weights, KV pages and recurrent states. Which of those a sequence uses is the caller's business."""

    _part = RankSlice()

    def __init__(
        self,
        config: ModelConfig,
        weights: Tensors,
        kernels: Kernels,
        *,
        groups: Sequence[CacheGroup],
        max_len: int,
        format: WeightFormat = WeightFormat.DENSE,
        dtype: torch.dtype | None = None,
        taps: Collection[int] = (),
        warnings: Sequence[str] = (),
    ) -> None:
        """`groups` are the config's, with their sizes. `taps` are the hidden states that will usually be read.

        `dtype` is that of most of the weights, if it may differ from the embedding's.
        """
        self.config, self.kernels, self.groups, self.max_len = config, kernels, groups, max_len
        self.progress, self.vocab_size = 0, config.vocab_size
        self._warnings, device = warnings, kernels.device
        load = Loader(weights, config.hidden_size, format, part=self._part, max_len=max_len, device=device)
        load = replace(load, model_prefix=model_prefix(weights))
        self._embeddings = [config.read_embedding(table, load).to(device, copy=True) for table in config.embeddings]
        dtype = dtype or self._embeddings[0].dtype
        if config.overflows_float16 and kernels.activation_dtype(dtype) is torch.float16:
            dtype = torch.bfloat16
        self._dtype = kernels.activation_dtype(dtype)
        computes_in_float32 = kernels.activation_dtype(torch.float16) is torch.float32  # whatever a matrix's type
        load = replace(load, dtype=dtype, cast_matrices=not computes_in_float32)
        self._experts = count_weights(config, kernels, load.dtype, format).experts
        self._experts_read = torch.zeros((), dtype=torch.int32, device=device)

        builder = OperationBuilder(kernels)
        calibration = None
        if format is not WeightFormat.DENSE:
            calibration = Calibration(self._embed(torch.tensor([config.first_token], device=device)), groups)
        layers = config.read_layers(load)  # a loop variable would hold one layer's tensors while the next is read
        self.layers = [self._build_layer(next(layers), i, builder, calibration) for i in range(config.layer_count)]
        head = config.read_head(load)
        self._head = kernels.linear(calibration.calibrated_head(head) if calibration else head)
        self._final_norm = copy_norm(head.norm, device)
        self.caches = [builder.caches[layout_name(index)] for index in range(len(groups))]
        self._movers: list[Mover] = [
            partial(_copy_states, layers) if group.kind == "recurrent" else kernels.mover(layers)
            for group, layers in zip(groups, self.caches, strict=True)
        ]
        width = sum(table.width for table in config.embeddings)
        step = StepSpec(self._compute, width, self._dtype, groups, max_len, taps, self._agree, self.layers)
        self._step = kernels.step(step)

    def abilities(self) -> Abilities:
        return Abilities(
            pages=self.groups[0].size,
            max_len=self.max_len,
            warnings=self._warnings,
            groups=self.groups,
            experts=self._experts,
        )

    @torch.inference_mode()
    def forward(
        self,
        tokens: Indices,
        spans: Sequence[Span],
        logit_rows: Indices,
        taps: Sequence[int] = (),
        moves: Moves | None = None,
        extras: Sequence[NDArray[Any]] = (),
    ) -> Output:
        last, moves = len(self.layers), moves or {}
        own = [np.asarray(values, np.int32) for values in (tokens, logit_rows, *(s for m in moves.values() for s in m))]
        staged = self._step.stage(spans, taps, [*own, *extras])
        on_device, wanted, *slots = staged.extras[: len(own)]
        for index, group in enumerate(moves):
            self._movers[group](slots[2 * index], slots[2 * index + 1])
        if self._experts:
            self._experts_read.zero_()
        states = staged.run(self._embed(on_device))
        self.progress += 1  # a graph counts no layers, nor does a native pass
        logits = self.logits(states[last].index_select(0, wanted))
        tapped = {i: rms_norm(states[i], self._final_norm) if i == last else states[i] for i in set(taps)}
        return Output(logits, tapped, self._experts_read.clone() if self._experts else None, staged.extras[len(own) :])

    def compute(self, tokens: Tensor, layouts: Sequence[Layout]) -> Tensor:
        """The last layer's output, for a pass whose inputs are already on the device."""
        return self._step.compute(self._embed(tokens), layouts)[len(self.layers)]

    def logits(self, outputs: Tensor) -> Tensor:
        logits, cap = self._logits(outputs), self.config.logit_cap
        return torch.tanh(logits / cap) * cap if cap else logits

    def move(self, sources: Sequence[int], destinations: Sequence[int], group: int = 0) -> None:
        if sources:
            self._movers[group](*upload_packed([np.array(sources), np.array(destinations)], self.kernels.device))

    def _build_layer(
        self, instructions: Instructions, layer: int, builder: OperationBuilder, calibration: Calibration | None
    ) -> list[Instruction[Operation]]:
        built = []
        for described in self._across_ranks(instructions):
            instruction = assign_group(described, self.groups)
            if isinstance(spec := instruction.operation, ExpertsSpec):
                instruction = instruction._replace(operation=replace(spec, counter=self._experts_read))
            built.append(builder.build(calibration.calibrated(instruction) if calibration else instruction, layer))
            if calibration:
                calibration.advance(built[-1])
        return built

    def _compute(self, x: Tensor, layouts: Sequence[Layout], taps: Collection[int]) -> dict[int, Tensor]:
        values = first_values(x, layouts)
        states = {0: x[:, : self.config.hidden_size]} if 0 in taps else {}
        for done, layer in enumerate(self.layers, 1):
            run(layer, values)
            self.progress += 1
            if done in taps or done == len(self.layers):
                states[done] = values[HIDDEN]
        return states

    # Tensor parallelism overrides the rest.

    def _embed(self, tokens: Tensor) -> Tensor:
        parts = []
        for table, embedding in zip(self._embeddings, self.config.embeddings, strict=True):
            rows = table.index_select(0, tokens).to(self._dtype)
            parts.append(rows if embedding.scale == 1 else rows * embedding.scale)
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)

    def _logits(self, x: Tensor) -> Tensor:
        return self._head(x)

    def _across_ranks(self, instructions: Instructions) -> Iterable[Instruction[object]]:
        return instructions

    def _agree(self, holds: bool) -> bool:
        return holds


def _copy_states(layers: Sequence[DeltaNet], sources: Tensor, destinations: Tensor) -> None:
    for layer in layers:
        for pool in layer.pools:
            pool[destinations] = pool[sources]
