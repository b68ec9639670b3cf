"""A GPU back end on probation: each operation is tried against the reference, on this very device, as it is built.

That also compiles every kernel before the first request.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import partial

import torch
from torch import Tensor

from outrider.errors import StartupError, first_line
from outrider.kernels import trials
from outrider.kernels.interface import DrawRule, Draws, Guesses, Kernels, Mover, RowEdit, Step, StepSpec
from outrider.kernels.layout import Span
from outrider.kernels.operations import Attention, AttentionSpec, Linear, LinearSpec
from outrider.kernels.reference import ReferenceKernels
from outrider.kernels.steps import Bucket, CaptureContext, StaticStep, StepLimits

# Before this, a capture that fails leaves torch's allocators believing that it is still under way, and a later
# allocation can crash the process (https://github.com/pytorch/pytorch/pull/180395).
_SURVIVES_FAILED_CAPTURE = "2.13"  # torch.__version__ compares as a version


class CheckedKernels(ReferenceKernels):
    def __init__(self, fast: Kernels, vocab: int, limits: StepLimits | None) -> None:
        """Without `limits`, steps are never static. Off a GPU they are static, but not captured."""
        super().__init__(fast.device)
        self.name = fast.name
        self._fast, self._reference, self._limits = fast, ReferenceKernels(fast.device), limits
        self._tried: set[Hashable] = set()
        self._failed: list[str] = []
        self._graphs = False
        # Enough to reach attention's tiles for prefill, unless an interpreter would take all day over them.
        self._context = 600 if fast.device.type == "cuda" else 6
        self._try("logits", vocab, partial(trials.try_process, fast, vocab))
        self._try("draw", vocab, partial(trials.try_draw, fast, vocab))
        self._try("accept", None, partial(trials.try_accept, fast))

    def linear(self, spec: LinearSpec) -> Linear:
        values = spec.weight.values
        key = (values.shape, values.dtype, spec.weight.format, spec.bias is None, spec.norm is None, spec.gating)
        return self._try("linear", key, partial(trials.try_linear, self._fast, spec, (1, 5, 40))).linear(spec)

    def attention(self, spec: AttentionSpec, shared: Attention | None = None) -> Attention:
        key = (
            spec.heads,
            spec.kv_heads,
            spec.head_dim,
            spec.window,
            spec.sinks,
            spec.rotary is None,
            spec.q_norm is None,
        )
        self._try("move", (spec.kv_heads, spec.head_dim), partial(trials.try_mover, self._fast, spec))
        return self._try("attention", key, partial(trials.try_attention, self._fast, spec, self._context)).attention(
            spec
        )

    def mover(self, layers: Sequence[Attention]) -> Mover:
        return self._for("move").mover(layers)

    def process(self, logits: Tensor, edits: Sequence[RowEdit], vocab: int, columns: Tensor | None = None) -> Tensor:
        return self._for("logits").process(logits, edits, vocab, columns)

    def draw(self, scores: Tensor, rules: Sequence[DrawRule], count: int = 1) -> Draws:
        return self._for("draw").draw(scores, rules, count)

    def accept(self, draws: Tensor, trees: Sequence[Guesses], depth: int) -> Tensor:
        return self._for("accept").accept(draws, trees, depth)

    @torch.inference_mode()
    def step(self, spec: StepSpec) -> Step:
        """The reference's attention reads spans on the host, which a graph would not do again."""
        if not self._limits or not spec.agree("attention" not in self._failed):
            return spec.eagerly
        step = StaticStep(spec, self._limits, self.device)
        if self.device.type == "cuda":
            context = CaptureContext.on(self.device)
            self._graphs = all(self._capture(spec, bucket, context) for bucket in step.buckets.values())
            self._rename()
        return spec.eagerly if "graphs" in self._failed else step

    def _capture(self, spec: StepSpec, bucket: Bucket, context: CaptureContext) -> bool:
        """Captured empty and replayed with real spans, so that any value that was baked in shows."""

        def replays_truly() -> None:
            spans = [Span([spec.groups[0].size - 1], 0, 0, [1, 3][: len(bucket.x)])]
            if len(bucket.x) > 2 and min(spec.groups[0].size, len(bucket.layout.page_tables)) > 1:
                spans.append(Span([0], 0, 0, [1]))
            rows = sum(span.rows for span in spans)
            bucket.fill(trials.random_tensor((rows, spec.width), self.device, spec.dtype), spans)
            replayed = {tap: output[:rows].clone() for tap, output in bucket.run().items()}
            for tap, output in bucket.compute().items():
                trials.compare(replayed[tap], output[:rows])

        bucket.compute()
        stages: list[Callable[[], None]] = [partial(_capture_or_stop, bucket, context), replays_truly]
        for stage, trial in enumerate(stages):
            self._try("graphs", (id(bucket), stage), trial)
            if not spec.agree("graphs" not in self._failed):  # ranks that went different ways would wait for ever
                self._fail("graphs", "another rank's did")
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
        on_torch = ", ".join(kernel for kernel in self._failed if kernel != "graphs")
        self.name = self._fast.name + "+graphs" * self._graphs + f" (reference: {on_torch})" * bool(on_torch)


def _capture_or_stop(bucket: Bucket, context: CaptureContext) -> None:
    """A failure ends the start if this process could not safely go on without graphs."""
    try:
        bucket.capture(context)
    except Exception as error:
        if isinstance(error, torch.OutOfMemoryError) or torch.__version__ >= _SURVIVES_FAILED_CAPTURE:
            raise
        raise StartupError(
            f"capturing a CUDA graph failed ({first_line(error)}), which torch {torch.__version__} cannot recover "
            "from: start with --enforce-eager, or install torch 2.13 or later"
        ) from error
