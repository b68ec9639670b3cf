"""A back end that does the GPU back end's work on the host, and has the CPU kernels emulate the device's."""

import sys
from collections.abc import Callable, Collection, Sequence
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
from outrider.kernels.gpu import logits as gpu_logits
from outrider.kernels.interface import DrawRule, Draws, Guesses, Mover, RowEdit, Step, StepSpec
from outrider.kernels.layout import Layout, RowLayout, Span
from outrider.kernels.operations import Attention, LinearSpec

P = ParamSpec("P")
T = TypeVar("T")


class SimulatedKernels(CpuKernels):
    """Only passes take device time, because their stated times include the output matrix and the draw."""

    def __init__(self, simulated: Device, model: PassTime, limits: steps.StepLimits | None) -> None:
        """`model` is the time of this process's language model. There can be only one back end in a process."""
        super().__init__(threads=1)
        self.name = "simulated"
        self._simulated, self._model, self._limits = simulated, model, limits
        _count_transfers(simulated)
        for name, value in list(vars(gpu_logits).items()):
            if isinstance(value, KernelInterface):
                setattr(gpu_logits, name, _CountedKernel(simulated))

    def linear(self, spec: LinearSpec) -> Any:
        return self._launched(super().linear(spec), "kernels", 2 if spec.norm else 1)

    def mover(self, layers: Sequence[Attention]) -> Mover:
        return self._launched(super().mover(layers), "kernels", 2)

    @torch.inference_mode()
    def step(self, spec: StepSpec) -> Step:
        spec = replace(spec, compute=partial(self._pass, spec, self._model if spec.layers else HEAD))
        if not self._limits:
            return spec.eagerly
        step = steps.StaticStep(spec, self._limits, self.device)
        for bucket in step.buckets.values():
            bucket.run = self._launched(bucket.compute, "replays")
        return step

    # The GPU's wrappers build and upload their tables, and launch kernels that compute nothing.

    def process(self, logits: Tensor, edits: Sequence[RowEdit], vocab: int, columns: Tensor | None = None) -> Tensor:
        gpu_logits.process(logits, edits, vocab, columns)
        with self._simulated.operation():
            return super().process(logits, edits, vocab, columns)

    def draw(self, scores: Tensor, rules: Sequence[DrawRule], count: int = 1) -> Draws:
        gpu_logits.draw(scores, rules, count)
        with self._simulated.operation():
            return super().draw(scores, rules, count)

    def accept(self, draws: Tensor, trees: Sequence[Guesses], depth: int) -> Tensor:
        gpu_logits.accept(draws, trees, depth)
        with self._simulated.operation():
            return super().accept(draws, trees, depth)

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
            with self._simulated.operation(time.seconds(len(x), len(real.spans))):
                outputs = spec.compute(torch.from_numpy(x.numpy()[is_real]), [real], taps)
            return {tap: _with_padding(output, is_real) for tap, output in outputs.items()}


def _without_padding(layout: RowLayout, is_real: Any) -> RowLayout:
    """The C kernels take no row with the slot -1. Of the spans, they read only how many there are."""
    starts = np.concatenate([[0], is_real.cumsum()]).astype(np.int32)[layout.row_starts.numpy()]
    has_rows = starts[1:] > starts[:-1]
    arrays = {name: getattr(layout, name).numpy()[is_real] for name in ("positions", "slots", "contexts", "masks")}
    arrays["page_tables"] = layout.page_tables.numpy()[has_rows]
    arrays["row_starts"] = np.concatenate([starts[:1], starts[1:][has_rows]])
    return RowLayout(
        **{name: torch.from_numpy(array) for name, array in arrays.items()},
        spans=[Span((), 0, 0)] * len(arrays["page_tables"]),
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
    staged, download, layouts_of = transfer.staged, transfer.download, vars(steps)["layouts_of"]
    is_for_host = False

    def counted(kind: str, tensor: Tensor) -> Tensor:
        if tensor.numel() and not is_for_host:
            simulated.launch(kind)
        return tensor

    def host_layouts(*arguments: Any) -> Any:
        """A bucket lays out its rows on the host, which here has the same `torch.device` as the device."""
        nonlocal is_for_host
        is_for_host = True
        try:
            return layouts_of(*arguments)
        finally:
            is_for_host = False

    vars(steps)["layouts_of"] = host_layouts
    _replace_everywhere(staged, lambda *arguments: counted("uploads", staged(*arguments)))
    _replace_everywhere(download, lambda tensor: counted("downloads", download(tensor)))
    _replace_everywhere(transfer.wait, lambda device: simulated.wait())


def _replace_everywhere(function: object, replacement: Callable[..., object]) -> None:
    """Some modules have imported it by name."""
    for module in [module for name, module in sys.modules.items() if name.startswith("outrider.")]:
        vars(module).update({name: replacement for name, value in vars(module).items() if value is function})
