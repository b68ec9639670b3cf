"""What an engine is started with."""

import json
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, get_args

from outrider.errors import StartupError, unknown_key
from outrider.pages import Window
from outrider.shapes import MOST_DRAFT_NODES, WIDEST_DRAFT, Choices, Lookahead, Schedule, parse_choices

API_KEY_VARIABLE = "OUTRIDER_API_KEY"
HEARTBEAT_VARIABLE = "OUTRIDER_PULSE"  # names the file that a detached server touches to show it is not frozen
GRPC_PORT = 50051

Quantization = Literal["none", "int8"]
KVCacheDtype = Literal["auto", "fp8", "fp8_e4m3"]
Device = Literal["auto", "cpu", "cuda"]
DraftDevice = Literal["auto", "cpu", "cuda", "shared"]
Role = Literal["target", "draft"]


class DeviceDefault(int):
    """A default that depends on the device. Its type tells it from the same number when a user gives that."""


USUAL_MAX_NUM_SEQS = DeviceDefault(64)  # on a CPU, and on a GPU that lacks the memory for more
GPU_MAX_NUM_SEQS = DeviceDefault(256)


@dataclass(frozen=True)
class Count:
    """The bounds of a whole number, which starts at 1."""

    most: int | None = None

    def allows(self, value: float) -> bool:
        return value >= 1 if self.most is None else value in range(1, self.most + 1)

    def __str__(self) -> str:
        return "1 or more" if self.most is None else f"from 1 to {self.most}"


@dataclass(frozen=True)
class Amount:
    """The bounds of a finite number above 0."""

    most: float | None = None

    def allows(self, value: float) -> bool:
        return 0 < value < math.inf and (self.most is None or value <= self.most)

    def __str__(self) -> str:
        return "above 0" if self.most is None else f"above 0, and at most {self.most}"


@dataclass(frozen=True)
class OneOf:
    choices: tuple[str, ...]

    def allows(self, value: object) -> bool:
        return value in self.choices

    def __str__(self) -> str:
        return " or ".join(map(repr, self.choices))


BOUNDS: Mapping[str, Count | Amount | OneOf] = {
    "quantization": OneOf(get_args(Quantization)),
    "draft_quantization": OneOf(get_args(Quantization)),
    "kv_cache_dtype": OneOf(get_args(KVCacheDtype)),
    "device": OneOf(get_args(Device)),
    "draft_device": OneOf(get_args(DraftDevice)),
    "max_num_seqs": Count(),
    "tensor_parallel_size": Count(),
    "data_parallel_size": Count(),
    "draft_replicas": Count(),
    "draft_width": Count(WIDEST_DRAFT),
    "max_draft_nodes": Count(MOST_DRAFT_NODES),
    "placement_timeout": Amount(),
    "worker_timeout": Amount(),
    "gpu_memory_utilization": Amount(1),
}
"""The values that `EngineConfig` accepts for these fields. Their flags and config keys take their types from here."""


def parse_placement(given: str | Mapping[str, Any]) -> dict[str, dict[str, float]]:
    """Returns, for each role, the Ray resources that one of its replicas reserves. Raises ValueError."""

    def section(value: object, path: str, keys: Sequence[str] = ()) -> Mapping[str, Any]:
        if not isinstance(value, Mapping):
            raise ValueError(
                f'{path[:-1]} must be an object, as in {{"target": {{"resources": {{"a100": 1}}}}}}'.lstrip()
            )
        if keys and (unknown := [key for key in value if key not in keys]):
            raise ValueError(unknown_key(unknown[0], keys, path))
        return value

    try:
        roles = section(json.loads(given) if isinstance(given, str) else given, "", get_args(Role))
    except json.JSONDecodeError as error:
        raise ValueError(f"is not valid JSON: {error}") from None
    placement = {}
    for role, given_for_role in roles.items():
        settings = section(given_for_role, f"{role}.", ["resources"])
        resources = section(settings.get("resources", {}), f"{role}.resources.")
        for name, amount in resources.items():
            if name in ("GPU", "bundle") or not name:
                raise ValueError(f"{role}.resources cannot have {name!r}; GPUs follow from --device and --draft-device")
            if type(amount) not in (int, float) or not 0.0001 <= amount < math.inf:
                raise ValueError(f"{role}.resources.{name} must be a number from 0.0001 up, not {amount!r}")
        placement[role] = dict(resources)
    return placement


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    """Each field is the command-line flag of the same name."""

    model: str
    revision: str | None = None
    lora: str | None = None
    served_model_name: str | None = None
    chat_template: str | None = None
    tool_call_parser: str | None = None
    reasoning_parser: str | None = None
    allow_control_tokens: bool = False
    quantization: Quantization = "none"
    draft: str | None = None
    draft_quantization: Quantization | None = None
    max_draft_len: int | None = None
    draft_len_schedule: str | None = None
    draft_width: int | None = None
    max_draft_nodes: int | None = None
    draft_ngram: bool = False
    lookahead: str | None = None
    medusa_choices: str | Sequence[Sequence[int]] | None = None
    max_model_len: int | None = None
    kv_cache_tokens: int | None = None
    kv_cache_dtype: KVCacheDtype = "auto"
    max_num_seqs: int = USUAL_MAX_NUM_SEQS
    max_waiting: int = 1024
    prefill_chunk: int | None = None
    device: Device = "auto"
    draft_device: DraftDevice = "auto"
    tensor_parallel_size: int = 1
    gpu_memory_utilization: float = 0.9
    deterministic: bool = False
    enforce_eager: bool = False
    threads: int | None = None
    reasoning_config: str | Mapping[str, Any] | None = None
    attention_window: int | None = None
    attention_sinks: int = 4
    request_timeout: float | None = None
    trust_remote_code: bool = False
    draft_ahead: bool | None = None
    data_parallel_size: int = 1
    draft_replicas: int = 1
    ray_address: str | None = None
    placement: str | Mapping[str, Any] | None = None
    placement_timeout: float = 600
    worker_timeout: float = 10
    worker_tls: bool = False
    overlap: bool = True

    def __post_init__(self) -> None:
        for name, bounds in BOUNDS.items():
            if (value := getattr(self, name)) is not None and not bounds.allows(value):
                raise StartupError(f"{name} must be {bounds}, not {value!r}")
        parsers: dict[str, Callable[[Any], object]] = {
            "draft_len_schedule": Schedule.parse,
            "lookahead": Lookahead.parse,
            "medusa_choices": parse_choices,
            "placement": parse_placement,
        }
        for name, parse in parsers.items():
            try:
                if getattr(self, name) is not None:
                    parse(getattr(self, name))
            except ValueError as error:
                raise StartupError(f"--{name.replace('_', '-')} {error}") from None
        if self.lora == "":  # as from a shell variable that is not set, which must not serve the base model instead
            raise StartupError("--lora is empty: give an adapter's folder or hub name")
        if self.device == "cpu":
            self._check_fits_cpu()
        if self.lookahead and self.draft != "lookahead":
            raise StartupError("--lookahead needs --draft lookahead")
        if self.draft_replicas > 1 and not self.replica_counts["draft"]:
            raise StartupError("--draft-replicas needs --draft")
        if self.draft_ahead and not self.has_room_ahead:
            raise StartupError("--draft-ahead needs an --attention-window that holds two drafts; lower --max-draft-len")
        if self.lanes and 0 < self.longest_draft < self.lanes.depth:
            raise StartupError(f"--max-draft-len must be at least {self.lanes.depth}, which Lookahead's lanes reach")
        if self.window and self.window.recent <= self.longest_draft:
            least = self.attention_sinks + self.longest_draft + 1
            raise StartupError(
                f"--attention-window must be at least {least}: more than the sinks and the longest draft"
            )

    def placed(self, target_on_gpu: bool) -> "EngineConfig":
        """With the defaults for the target's device. Raises if a flag needs another device."""
        if not target_on_gpu:
            self._check_fits_cpu()
        elif self.has_default_batch:
            return replace(self, max_num_seqs=GPU_MAX_NUM_SEQS)
        return self

    def _check_fits_cpu(self) -> None:
        if self.has_fp8_cache:
            raise StartupError(f"--kv-cache-dtype {self.kv_cache_dtype} needs a GPU, and the target runs on the CPU")

    def resources(self, role: Role) -> Mapping[str, float]:
        return parse_placement(self.placement or {}).get(role, {})

    @property
    def has_default_batch(self) -> bool:
        return isinstance(self.max_num_seqs, DeviceDefault)

    @property
    def has_fp8_cache(self) -> bool:
        """Whether the target has one. A drafter's keys and values always have 16 bits."""
        return self.kv_cache_dtype != "auto"

    @property
    def has_room_ahead(self) -> bool:
        """Whether the attention window allows draft-ahead, which appends a second draft to the one being verified."""
        return not self.window or self.window.recent > 2 * self.longest_draft + 1

    @property
    def window(self) -> Window | None:
        return Window(self.attention_window, self.attention_sinks) if self.attention_window else None

    @cached_property
    def schedule(self) -> Schedule | None:
        return Schedule.parse(self.draft_len_schedule) if self.draft_len_schedule else None

    @cached_property
    def longest_draft(self) -> int:
        if self.max_draft_len is not None:
            return self.max_draft_len
        scheduled = [length for _, length in self.schedule.steps] if self.schedule else []
        return max(8, *scheduled, self.lanes.depth + 1 if self.lanes else 0)

    @property
    def targets_per_drafter(self) -> int:
        """Rounded up. A drafter's cache is so many times the size of a target's."""
        return -(-self.data_parallel_size // self.draft_replicas)

    @property
    def replica_counts(self) -> dict[Role, int]:
        """How many workers of each role get processes of their own. Without a draft method, no draft worker does."""
        has_method = self.draft or self.draft_ngram
        return {"target": self.data_parallel_size, "draft": self.draft_replicas if has_method else 0}

    @cached_property
    def lanes(self) -> Lookahead | None:
        """The shape of Lookahead decoding, if that is the draft method."""
        return Lookahead.parse(self.lookahead or "4,3,4") if self.draft == "lookahead" else None

    @cached_property
    def choices(self) -> Choices:
        return parse_choices(self.medusa_choices) if self.medusa_choices else ()

    @property
    def most_tree_rows(self) -> int:
        """The most rows that one sequence's draft adds to a verify pass, not counting its root."""
        return self.tree_shape[1] + (self.lanes.scratch_rows if self.lanes else 0)

    @cached_property
    def tree_shape(self) -> tuple[int | None, int]:
        """The most children of a node (None if no setting fixes it), and the most nodes in a tree."""
        width, nodes = None, min(16, (self.attention_window or self.max_model_len or 32) // 2)
        if choices := self.choices:
            width, nodes = max(Counter(map(len, choices)).values()), len(choices)
        elif (lanes := self.lanes) and not self.draft_ngram:
            width, nodes = lanes.guesses, lanes.guesses * (lanes.ngram - 1)
        nodes = max(nodes, self.longest_draft)  # a caller's prediction is a chain of up to that length
        return self.draft_width or width, self.max_draft_nodes or nodes
