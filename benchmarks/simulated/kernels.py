"""A back end that does the GPU back end's work on the host, and has the CPU kernels emulate the device's."""

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any, ParamSpec, TypeVar

import numpy as np
import torch
from torch import Tensor
from triton.runtime import KernelInterface

from benchmarks.simulated.device import Device
from benchmarks.simulated.timings import HEAD, PassTime
from outrider.kernels import steps, transfer
from outrider.kernels.cpu import CpuKernels
from outrider.kernels.gpu import draw as gpu_draw
from outrider.kernels.gpu import logits as gpu_logits
from outrider.kernels.interface import Draws, Masks, Mover, Step, StepSpec
from outrider.kernels.layout import Layout, RowLayout
from outrider.kernels.operations import Attention, LinearSpec
from outrider.kernels.sampling import SampledRows, SamplingTable

P = ParamSpec("P")
T = TypeVar("T")


class SimulatedKernels(CpuKernels):
    """Only passes take device time, because their stated times include the output matrix and the draw."""

    queues_work = True

    def __init__(self, simulated: Device, model: PassTime, limits: steps.StepLimits | None) -> None:
        """`model` is the time of this process's language model. There can be only one back end in a process."""
        super().__init__(threads=1)
        self.name = "simulated"
        self._simulated, self._model, self._limits = simulated, model, limits
        _count_transfers(simulated)
        for module in (gpu_logits, gpu_draw):
            kernels = [name for name, value in vars(module).items() if isinstance(value, KernelInterface)]
            vars(module).update(dict.fromkeys(kernels, _CountedKernel(simulated)))

    def linear(self, spec: LinearSpec) -> Any:
        return self._launched(super().linear(spec), "kernels", 2 if spec.norm else 1)

    def mover(self, layers: Sequence[Attention]) -> Mover:
        return self._launched(super().mover(layers), "kernels", 2)

    @torch.inference_mode()
    def step(self, spec: StepSpec) -> Step:
        spec = replace(spec, compute=partial(self._pass, spec, self._model if spec.layers else HEAD))
        if not self._limits:
            return Step(spec, self.device)
        step = steps.StaticStep(spec, self._limits, self.device)
        for bucket in step.buckets.values():
            bucket.run = self._launched(bucket.compute, "replays")
        return step

    def graph(self, compute: Callable[[], Tensor], fill: Callable[[int], None]) -> Callable[[], Tensor]:
        return self._launched(compute, "replays") if self._limits else compute

    def process(
        self, logits: Tensor, rows: SampledRows, vocab: int, columns: Tensor | None = None, masks: Masks | None = None
    ) -> Tensor:
        with self._after(gpu_logits.process, logits, rows, vocab, columns, masks):
            return super().process(logits, rows, vocab, columns, masks)

    def count(self, table: SamplingTable, slots: Tensor, tokens: Tensor) -> None:
        with self._after(gpu_logits.count, table, slots, tokens):
            super().count(table, slots, tokens)

    def draw(self, scores: Tensor, rows: SampledRows, count: int = 1) -> Draws:
        with self._after(gpu_draw.draw, scores, rows.table.entries, rows.slots, rows.keys, count, rows.filters):
            return super().draw(scores, rows, count)

    def accept(self, draws: Tensor, tokens: Tensor, parents: Tensor, bounds: Tensor, length: int) -> Tensor:
        with self._after(gpu_logits.accept, draws, tokens, parents, bounds, length):
            return super().accept(draws, tokens, parents, bounds, length)

    def _after(self, wrapper: Callable[..., object], *arguments: object) -> AbstractContextManager[None]:
        """Outside a graph, the GPU's own wrapper runs first, and launches kernels that compute nothing."""
        if not self._simulated.is_emulating:
            wrapper(*arguments)
        return self._simulated.operation()

    def _launched(self, function: Callable[P, T], kind: str, launches: int = 1) -> Callable[P, T]:
        def launch(*arguments: P.args, **options: P.kwargs) -> T:
            if self._simulated.is_emulating:
                return function(*arguments, **options)
            with self._simulated.operation(0, kind, launches):
                return function(*arguments, **options)

        return launch

    def _pass(
        self, spec: StepSpec, time: PassTime, x: Tensor, layouts: Sequence[Layout], taps: Collection[int]
    ) -> dict[int, Tensor]:
        [layout] = layouts  # the synthetic models have one cache group
        assert isinstance(layout, RowLayout)
        with self._simulated.operation(0, "kernels", time.eager_launches):
            is_real = layout.slots.numpy() >= 0
            real = _without_padding(layout, is_real)
            with self._simulated.operation(time.seconds(len(x), len(real.page_tables))):
                outputs = spec.compute(torch.from_numpy(x.numpy()[is_real]), [real], taps)
            return {tap: _with_padding(output, is_real) for tap, output in outputs.items()}


def _without_padding(layout: RowLayout, is_real: Any) -> RowLayout:
    """The C kernels take no row with the slot -1."""
    starts = np.concatenate([[0], is_real.cumsum()]).astype(np.int32)[layout.row_starts.numpy()]
    has_rows = starts[1:] > starts[:-1]
    arrays = {name: getattr(layout, name).numpy()[is_real] for name in ("positions", "slots", "contexts", "masks")}
    arrays["page_tables"] = layout.page_tables.numpy()[has_rows]
    arrays["row_starts"] = np.concatenate([starts[:1], starts[1:][has_rows]])
    return RowLayout(
        **{name: torch.from_numpy(array) for name, array in arrays.items()},
        last_page=int(arrays["page_tables"].max(initial=0)),
        last_position=int(arrays["positions"].max(initial=0)),
    )


def _with_padding(rows: Tensor, is_real: Any) -> Tensor:
    padded = np.zeros((len(is_real), rows.shape[1]), np.float32)
    padded[is_real] = rows.numpy()
    return torch.from_numpy(padded)


class _CountedKernel:
    """Stands in for a Triton kernel, which is launched as `kernel[grid](...)`."""

    def __init__(self, simulated: Device) -> None:
        self._simulated = simulated

    def __getitem__(self, grid: object) -> Callable[..., None]:
        return lambda *arguments, **options: self._simulated.launch("kernels")


def _count_transfers(simulated: Device) -> None:
    """Every upload is staged first. An empty tensor needs no copy."""

    def counting(kind: str, transfer_function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def counted(*arguments: Any) -> Tensor:
            if (tensor := transfer_function(*arguments)).numel():
                simulated.launch(kind)
            return tensor

        return counted

    def stopwatch(_: torch.device) -> Callable[[], Callable[[], float]]:
        started = simulated.queued_seconds
        simulated.launch("events", 2)
        return lambda: (simulated.queued_seconds - started).__float__

    vars(transfer).update(
        _staged=counting("uploads", transfer._staged),
        download=counting("downloads", transfer.download),
        wait=lambda _: simulated.wait(),
        stopwatch=stopwatch,
    )
