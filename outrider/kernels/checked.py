"""A GPU back end that checks each operation against the reference, on its own device, as it builds it.

An operation that fails is replaced by the reference's. The checks also compile the kernels before the first request.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import fields, is_dataclass, replace
from functools import cached_property, partial

import torch
from torch import Tensor

from outrider.errors import StartupError, first_line
from outrider.kernels import graphs, trials
from outrider.kernels.interface import Draws, Kernels, Masks, Mover, Step, StepSpec
from outrider.kernels.operations import (
    AddNorm,
    AddNormSpec,
    Attention,
    AttentionSpec,
    DeltaNet,
    DeltaNetSpec,
    Experts,
    ExpertsSpec,
    Gate,
    GateSpec,
    Linear,
    LinearSpec,
)
from outrider.kernels.reference import ReferenceKernels
from outrider.kernels.sampling import SampledRows, SamplingTable
from outrider.kernels.steps import Bucket, StaticStep, StepLimits

# The reference's versions of these read spans or tensors on the host, which a graph would not do again.
_NOT_CAPTURABLE = frozenset({"attention", "experts", "delta net"})
_NOT_CAPTURABLE_IN_DRAFTS = _NOT_CAPTURABLE | {"logits", "draw"}


class CheckedKernels(ReferenceKernels):
    def __init__(self, fast: Kernels, vocab: int, limits: StepLimits | None) -> None:
        """Without `limits`, steps are never static. Off a GPU they are static, but not captured."""
        super().__init__(fast.device)
        self.name, self.queues_work = fast.name, fast.queues_work
        self._fast, self._reference, self._limits = fast, ReferenceKernels(fast.device), limits
        self._tried: set[Hashable] = set()
        self._failed: list[str] = []
        self._graphs = False
        # A GPU's trials are long enough to use the tiles for prefill. The interpreter is too slow for that.
        self._context = 600 if fast.device.type == "cuda" else 6
        self._try("logits", vocab, partial(trials.try_process, fast, vocab))
        self._try("draw", vocab, partial(trials.try_draw, fast, vocab))
        self._try("accept", None, partial(trials.try_accept, fast))

    def linear(self, spec: LinearSpec) -> Linear:
        return self._try("linear", _key(spec), partial(trials.try_linear, self._fast, spec, (1, 5, 40))).linear(spec)

    def attention(self, spec: AttentionSpec, shared: Attention | None = None) -> Attention:
        key = _key(replace(spec, pages=0, kv_layer=None if spec.kv_layer is None else 0))
        trial = partial(trials.try_attention, self._fast, spec, self._context)
        return self._try("attention", key, trial).attention(spec, shared)

    def experts(self, spec: ExpertsSpec) -> Experts:
        key = (_key(replace(spec, gate_up=(), down=())), _key(spec.gate_up[0]), _key(spec.down[0]))
        row_counts = [1, 5]
        if self.device.type == "cuda":  # with 40 rows for each expert, it reaches the tiles for prefill
            row_counts.append(40 * len(spec.down) // spec.top_k)
        return self._try("experts", key, partial(trials.try_experts, self._fast, spec, row_counts)).experts(spec)

    def delta_net(self, spec: DeltaNetSpec) -> DeltaNet:
        trial = partial(trials.try_delta_net, self._fast, spec, min(self._context, 40))
        return self._try("delta net", _key(spec), trial).delta_net(spec)

    def add_norm(self, spec: AddNormSpec) -> AddNorm:
        key = (_key(spec.norm), spec.scale == 1)  # each layer may have a scale of its own
        return self._try("norm", key, partial(trials.try_add_norm, self._fast, spec)).add_norm(spec)

    def gate(self, spec: GateSpec) -> Gate:
        return self._try("gate", _key(spec), partial(trials.try_gate, self._fast, spec)).gate(spec)

    def mover(self, layers: Sequence[Attention]) -> Mover:
        shapes = tuple(sorted({(layer.keys.shape[1], layer.keys.shape[2]) for layer in layers}))
        is_fp8 = layers[0].keys.dtype == torch.float8_e4m3fn
        return self._try("move", (shapes, is_fp8), partial(trials.try_mover, self._fast, shapes, is_fp8)).mover(layers)

    def process(
        self, logits: Tensor, rows: SampledRows, vocab: int, columns: Tensor | None = None, masks: Masks | None = None
    ) -> Tensor:
        return self._for("logits").process(logits, rows, vocab, columns, masks)

    def count(self, table: SamplingTable, slots: Tensor, tokens: Tensor) -> None:
        self._for("logits").count(table, slots, tokens)

    def draw(self, scores: Tensor, rows: SampledRows, count: int = 1) -> Draws:
        return self._for("draw").draw(scores, rows, count)

    def accept(self, draws: Tensor, tokens: Tensor, parents: Tensor, bounds: Tensor, length: int) -> Tensor:
        return self._for("accept").accept(draws, tokens, parents, bounds, length)

    @torch.inference_mode()
    def step(self, spec: StepSpec) -> Step:
        if not self._limits or not spec.agree(_NOT_CAPTURABLE.isdisjoint(self._failed)):
            return Step(spec, self.device)
        step = StaticStep(spec, self._limits, self.device)
        if self.device.type == "cuda":
            context = graphs.CaptureContext.on(self.device)
            self._graphs = all(self._capture(spec, bucket, context) for bucket in step.buckets.values())
            self._rename()
        return Step(spec, self.device) if "graphs" in self._failed else step

    def graph(self, compute: Callable[[], Tensor], fill: Callable[[int], None]) -> Callable[[], Tensor]:
        if not self._limits or self.device.type != "cuda" or not _NOT_CAPTURABLE_IN_DRAFTS.isdisjoint(self._failed):
            return compute
        return self._capture_draft(compute, fill, self._draft_context)

    @cached_property
    def _draft_context(self) -> graphs.CaptureContext:
        return graphs.CaptureContext.on(self.device)

    def _capture_draft(
        self, compute: Callable[[], Tensor], fill: Callable[[int], None], context: graphs.CaptureContext
    ) -> Callable[[], Tensor]:
        checked = [compute]

        def trial() -> None:
            fill(0)
            compute()  # which compiles whatever is left to compile
            replay = graphs.capture(compute, context)
            fill(1)
            if not torch.equal(replay().clone(), compute()):
                raise trials.MismatchError("a replayed draft differs from a computed one")
            checked.append(replay)

        self._try("graphs", compute, trial)
        self._graphs = "graphs" not in self._failed
        self._rename()
        return checked[-1]

    def _capture(self, spec: StepSpec, bucket: Bucket, context: graphs.CaptureContext) -> bool:
        def capture() -> None:
            bucket.run = graphs.capture(bucket.compute, context)

        bucket.clear()
        bucket.compute()  # which compiles whatever is left to compile
        stages: list[Callable[[], None]] = [capture, partial(trials.try_replay, bucket, spec)]
        for stage, trial in enumerate(stages):
            self._try("graphs", (id(bucket), stage), trial)
            if not spec.agree("graphs" not in self._failed):  # ranks that went different ways would wait for ever
                self._fail("graphs", "it failed on another rank")
                return False
        return True

    def _for(self, kernel: str) -> Kernels:
        return self._reference if kernel in self._failed else self._fast

    def _try(self, kernel: str, key: Hashable, trial: Callable[[], None]) -> Kernels:
        if kernel not in self._failed and (kernel, key) not in self._tried:
            self._tried.add((kernel, key))
            try:
                trial()
            except (torch.OutOfMemoryError, StartupError):
                raise
            except Exception as error:  # compilers and drivers raise whatever they like
                self._fail(kernel, first_line(error))
        return self._for(kernel)

    def _fail(self, kernel: str, reason: str) -> None:
        if kernel not in self._failed:
            self._failed.append(kernel)
            what, instead = ("CUDA graphs", "none") if kernel == "graphs" else (f"the {kernel} kernel", "torch")
            self.warnings.append(f"{what} failed the check on {self.device} ({reason}); using {instead} instead")
            self._rename()

    def _rename(self) -> None:
        self.name = f"{self._fast.name}+graphs" if self._graphs else self._fast.name
        if on_torch := [kernel for kernel in self._failed if kernel != "graphs"]:
            self.name += f" (reference: {', '.join(on_torch)})"


def _key(spec: object) -> Hashable:
    """All of a spec but the values in its tensors. Operations with the same key need only one trial."""
    if isinstance(spec, Tensor):
        return spec.shape, spec.dtype
    if is_dataclass(spec):
        return tuple(_key(getattr(spec, field.name)) for field in fields(spec))
    return spec
