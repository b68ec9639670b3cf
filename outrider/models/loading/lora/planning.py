"""Turning an adapter's tensors into edits of a checkpoint's. Every tensor becomes part of an edit, or is refused."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import NamedTuple

from torch import Tensor

from outrider.errors import StartupError
from outrider.models.loading.lora.config import LoraConfig
from outrider.models.loading.lora.edits import Add, AddProduct, Edit, Replace, ReplaceRows
from outrider.models.loading.lora.layout import (
    EMBEDDING,
    HEAD,
    CheckpointLayout,
    Index,
    Parameter,
    Shape,
    canonical_name,
)

_LORA_TENSOR = re.compile(
    r"(?P<module>.+?)(?P<wrappers>(\.base_layer)*)"
    r"\.(?P<part>lora_[AB]\.weight|lora_B\.bias|lora_embedding_[AB]|lora_magnitude_vector(\.weight)?)"
)
_TOKEN_ROWS = ".token_adapter.trainable_tokens_delta"
_WRAPPERS = re.compile(r"\.(base_layer|token_adapter|original_module|modules_to_save(\.default)?)(?=\.)")
_TARGETABLE = ("weight", "gate_up_proj", "gate_up_proj_bias", "down_proj", "down_proj_bias")
"""The parameters that `target_parameters` can name, in the order in which modules define them and peft wraps them."""

_TIED_TO = {EMBEDDING: HEAD, HEAD: EMBEDDING}
_RESIZED = "the vocabulary was resized for training, which is not supported: serve the model that peft merges"


class Plan(NamedTuple):
    edits: Mapping[str, list[tuple[Index, Edit]]]  # by stored tensor: its parts' edits, in order
    untargeted: list[str]  # modules that have LoRA tensors, although the config leaves them out
    unadapted: list[str]  # modules that have none, although the config targets them


class _Lora(NamedTuple):
    """The tensors of one adapted module or parameter."""

    name: str  # what the config's patterns are matched against
    parameter: str
    prefix: str  # of its tensors' names
    parts: dict[str, Tensor]  # by the rest of the name


def plan_edits(config: LoraConfig, tensors: Mapping[str, Tensor], layout: CheckpointLayout, tied: bool) -> Plan:
    """`tied` says that the embedding and the output head are one parameter.

    The result is what peft computes with the adapter unmerged. Its own merge would leak the LoRA of either of two
    tied layers into the other.
    """
    planner = _Planner(config, layout, tied)
    token_rows = {name: tensor for name, tensor in tensors.items() if name.endswith(_TOKEN_ROWS)}
    factors = {name: tensor for name, tensor in tensors.items() if _LORA_TENSOR.fullmatch(name)}
    whole = {name: tensor for name, tensor in tensors.items() if name not in token_rows and name not in factors}
    replaced = planner.replace_tensors(whole)
    with_token_rows = planner.replace_token_rows(token_rows)
    loras = [lora for lora in planner.group(factors) if not layout.skips(lora.parameter)]
    planner.add_products(loras)
    planner.check_none_missing(replaced, with_token_rows)
    # With ensure_weight_tying, peft saves the head's LoRA, but drops the head from target_modules.
    modules = [lora for lora in loras if lora.name != lora.parameter and canonical_name(lora.parameter) != HEAD]
    untargeted = [lora.name for lora in modules if config.leaves_out(lora.name)]
    adapted = {canonical_name(lora.parameter) for lora in loras}
    matrices = [name for name in layout.names_outside_experts() if name.endswith(".weight") and name not in adapted]
    return Plan(dict(planner.edits), untargeted, list(filter(config.targets_module, map(_module_of, matrices))))


class _Planner:
    def __init__(self, config: LoraConfig, layout: CheckpointLayout, tied: bool) -> None:
        self._config, self._layout, self._tied = config, layout, tied
        self.edits: defaultdict[str, list[tuple[Index, Edit]]] = defaultdict(list)

    def replace_tensors(self, tensors: Mapping[str, Tensor]) -> Collection[str]:
        """Trained biases and saved embeddings overwrite the model's parameters. `modules_to_save` are copies.

        Returns the canonical names of the parameters that are replaced.
        """
        originals: dict[str, Tensor] = {}
        copies: dict[str, Tensor] = {}
        for name, tensor in tensors.items():
            parameter = _WRAPPERS.sub("", name)
            if self._layout.skips(parameter):
                continue
            _check_shape(name, tensor, self._find(parameter, name).shape, self._vocabulary_axis(parameter, 0))
            is_copy = ".original_module." not in name and self._config.saves_module(parameter.rpartition(".")[0])
            earlier = (copies if is_copy else originals).setdefault(canonical_name(parameter), tensor)
            if earlier is not tensor and not earlier.equal(tensor):
                raise StartupError(f"it has two different values for {parameter}")
        if self._tied:
            originals = _shared_between_tied(originals)
            if self._config.ensure_weight_tying:
                copies = _shared_between_tied(copies)
        replacements = originals | copies
        for name, tensor in replacements.items():
            for piece in self._find(name, name).pieces:
                self.edits[piece.tensor].append((piece.destination, Replace(tensor[piece.source])))
        return replacements.keys()

    def replace_token_rows(self, tensors: Mapping[str, Tensor]) -> Collection[str]:
        """Returns the canonical names of the parameters that get new rows."""
        edits: dict[str, ReplaceRows] = {}
        for name, tensor in tensors.items():
            module = name.removesuffix(_TOKEN_ROWS)
            rows, shape = self._config.token_indices(module), self._find(f"{module}.weight", name).shape
            if not rows and self._tied and canonical_name(f"{module}.weight") == HEAD:
                rows = self._config.token_indices(_module_of(EMBEDDING))
            if not rows:
                raise StartupError(f"it has {name}, but its trainable_token_indices name no tokens for that")
            if max(rows) >= shape[0]:
                raise StartupError(f"it trains the token {max(rows)}, but the model has {shape[0]}: {_RESIZED}")
            _check_shape(name, tensor, (len(rows), *shape[1:]))
            edits[canonical_name(f"{module}.weight")] = ReplaceRows(rows, tensor)
        if self._tied and EMBEDDING in edits:
            edits.setdefault(HEAD, edits[EMBEDDING])
        for name, edit in edits.items():
            self._edit_matrix(self._find(name, name), edit)
        return edits.keys()

    def check_none_missing(self, replaced: Collection[str], with_token_rows: Collection[str]) -> None:
        for name in self._layout.names_outside_experts():
            module = _module_of(name)
            if self._config.saves_contents(module) and name not in replaced:
                raise StartupError(f"its modules_to_save cover {name}, but it has no tensor for that")
            if self._config.token_indices(module) and name not in with_token_rows:
                raise StartupError(f"its trainable_token_indices name {module}, but it has no tensor for that")

    def group(self, tensors: Mapping[str, Tensor]) -> list[_Lora]:
        """peft wraps a module once for each of its parameters that is targeted, and names none of them."""
        by_module: defaultdict[str, dict[str, dict[str, Tensor]]] = defaultdict(dict)
        for name, tensor in tensors.items():
            match = _LORA_TENSOR.fullmatch(name)
            assert match
            part = "lora_magnitude_vector" if "magnitude" in match["part"] else match["part"]
            by_module[match["module"]].setdefault(match["module"] + match["wrappers"], {})[part] = tensor
        loras = []
        for wrapped, by_prefix in by_module.items():
            module = _WRAPPERS.sub("", wrapped)
            candidates = [f"{module}.{parameter}" for parameter in _TARGETABLE]
            targeted = [name for name in candidates if self._config.targets_parameter(name) and self._layout.find(name)]
            if len(by_prefix) != max(1, len(targeted)):
                raise StartupError(f"its tensors for {module} do not match its target_parameters")
            if not targeted:
                [(prefix, parts)] = by_prefix.items()
                loras.append(_Lora(module, f"{module}.weight", prefix, parts))
            innermost_first = sorted(by_prefix, key=len, reverse=True)
            for name, prefix in zip(targeted, innermost_first, strict=False):
                loras.append(_Lora(name, name, prefix, by_prefix[prefix]))
        return loras

    def add_products(self, loras: list[_Lora]) -> None:
        seen: dict[str, str] = {}
        fused = []
        for lora in loras:
            parameter = self._find(lora.parameter, f"{lora.prefix}.{min(lora.parts)}")
            if (other := seen.setdefault(canonical_name(lora.parameter), lora.prefix)) != lora.prefix:
                raise StartupError(f"it adapts one parameter twice, as {other} and as {lora.prefix}")
            if not self._config.rank(lora.name):
                raise StartupError(f"its rank_pattern gives {lora.name} the rank 0, but it has tensors for that")
            if len(parameter.shape) == 2:
                self._add_to_matrix(lora, parameter)
            elif len(parameter.pieces) > 1:
                self._check_parts(lora, ["lora_A.weight", "lora_B.weight"])
                fused.append((lora, parameter))
            else:
                raise StartupError(f"it adapts {lora.name}, which is not a matrix")
        if fused:
            a_spans_columns = self._a_spans_columns(fused)
            for lora, parameter in fused:
                self._add_to_experts(lora, parameter, a_spans_columns)

    def _add_to_matrix(self, lora: _Lora, parameter: Parameter) -> None:
        config, (rows, columns) = self._config, parameter.shape
        rank, scale = config.rank(lora.name), config.scale(lora.name)
        is_embedding = canonical_name(lora.name).startswith("embed_tokens") and lora.name != lora.parameter
        shapes: dict[str, Shape]
        if is_embedding:
            shapes = {"lora_embedding_A": (rank, rows), "lora_embedding_B": (columns, rank)}
        else:
            shapes = {"lora_A.weight": (rank, columns), "lora_B.weight": (rows, rank)}
        if config.use_dora:
            shapes["lora_magnitude_vector"] = (columns if is_embedding else rows,)
        if config.lora_bias:
            shapes["lora_B.bias"] = (rows,)
        self._check_parts(lora, list(shapes))
        for part, shape in shapes.items():
            axis = {"lora_embedding_A": 1, "lora_B.weight": 0}.get(part)
            _check_shape(f"{lora.prefix}.{part}", lora.parts[part], shape, self._vocabulary_axis(lora.parameter, axis))

        magnitude = lora.parts.get("lora_magnitude_vector")
        if is_embedding:
            a, b = lora.parts["lora_embedding_A"], lora.parts["lora_embedding_B"]
            self._edit_matrix(parameter, AddProduct(a.T, b.T, scale, magnitude, input_axis=0))
        else:
            a, b = lora.parts["lora_A.weight"], lora.parts["lora_B.weight"]
            self._edit_matrix(parameter, AddProduct(b, a, scale, magnitude))
        if config.lora_bias:
            if not (bias := self._layout.find(f"{lora.name}.bias")):
                raise StartupError(f"its lora_bias cannot be merged, because the model's {lora.name} has no bias")
            self._edit_matrix(bias, Add(lora.parts["lora_B.bias"], scale))

    def _add_to_experts(self, lora: _Lora, parameter: Parameter, a_spans_columns: bool) -> None:
        """Each expert has factors of its own. A stacks them expert by expert, and B interleaves them."""
        (experts, rows, columns), rank = parameter.shape, self._config.rank(lora.name)
        a_size, b_size = (columns, rows) if a_spans_columns else (rows, columns)
        _check_shape(f"{lora.prefix}.lora_A.weight", lora.parts["lora_A.weight"], (experts * rank, a_size))
        _check_shape(f"{lora.prefix}.lora_B.weight", lora.parts["lora_B.weight"], (b_size, rank * experts))
        a = lora.parts["lora_A.weight"].reshape(experts, rank, a_size)
        b = lora.parts["lora_B.weight"].reshape(b_size, rank, experts).permute(2, 0, 1)
        left, right = (b, a) if a_spans_columns else (a.mT, b.mT)
        scale = self._config.scale(lora.name)
        for piece in parameter.pieces:
            edit = AddProduct(left[piece.source], right[piece.source[0]], scale)
            self.edits[piece.tensor].append((piece.destination, edit))

    def _a_spans_columns(self, fused: list[tuple[_Lora, Parameter]]) -> bool:
        """Versions of peft differ on which axis of fused experts A is for. Shapes show it, unless all are square."""
        for lora, parameter in fused:
            _, rows, columns = parameter.shape
            if rows != columns:
                return lora.parts["lora_A.weight"].shape[-1:] != (rows,)
        stated, is_transposed = self._config.peft_version, fused[0][1].is_transposed
        version = tuple(map(int, re.findall(r"\d+", stated)[:3]))  # it is not stated before 0.18
        if "dev" in stated and (0, 18, 1) < version <= (0, 19, 1):
            raise StartupError(
                f"its peft_version {stated} does not tell how the factors of {fused[0][0].name} are laid out"
            )
        if version < (0, 19, 0):
            return False
        return is_transposed if version == (0, 19, 0) else not is_transposed

    def _check_parts(self, lora: _Lora, expected: list[str]) -> None:
        if missing := [part for part in expected if part not in lora.parts]:
            raise StartupError(f"it has no tensor {lora.prefix}.{missing[0]}")
        if extra := [part for part in lora.parts if part not in expected]:
            raise StartupError(f"it has {lora.prefix}.{extra[0]}, which its adapter_config.json does not call for")

    def _edit_matrix(self, parameter: Parameter, edit: Edit) -> None:
        [piece] = parameter.pieces
        self.edits[piece.tensor].append((piece.destination, edit))

    def _find(self, parameter: str, tensor: str) -> Parameter:
        if not (found := self._layout.find(parameter)):
            raise StartupError(f"it has a tensor that the model has no place for: {tensor}")
        return found

    @staticmethod
    def _vocabulary_axis(parameter: str, axis: int | None) -> int | None:
        return axis if canonical_name(parameter) in _TIED_TO else None


def _module_of(parameter: str) -> str:
    """From a canonical name, to that of its module in a text-only model."""
    return (parameter if parameter == HEAD else f"model.{parameter}").rpartition(".")[0]


def _shared_between_tied(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Gives the embedding and the output head each other's value, where only one of them has one."""
    return {_TIED_TO[name]: tensor for name, tensor in tensors.items() if name in _TIED_TO} | dict(tensors)


def _check_shape(name: str, tensor: Tensor, shape: Shape, vocabulary_axis: int | None = None) -> None:
    if tensor.shape == shape:
        return
    problem = f"{name} has the shape {list(tensor.shape)}, but the model and adapter_config.json imply {list(shape)}"
    if tensor.dim() == len(shape):
        wrong_axes = [axis for axis, size in enumerate(shape) if tensor.shape[axis] != size]
        if wrong_axes == [vocabulary_axis]:
            problem += f": {_RESIZED}"
    raise StartupError(problem)
