"""Opening a config's checkpoints, and deriving from them what the front ends and the workers need."""

import hashlib
import json
import logging
from dataclasses import dataclass, replace
from pathlib import Path

import jinja2
from transformers.utils.chat_template_utils import _compile_jinja_template

from outrider.api.chat.formats.base import ToolFormat
from outrider.api.chat.template import ChatTemplate
from outrider.api.schema.options import ReasoningConfig, SamplingDefaults
from outrider.api.served_model import ServedModel
from outrider.config import EngineConfig, Role
from outrider.errors import InvalidRequestError, StartupError
from outrider.kernels.steps import StepLimits
from outrider.kernels.weights import WeightFormat
from outrider.models.config import GenericConfig, ModelConfig
from outrider.models.heads import Head, HeadConfig
from outrider.models.loading.checkpoint import Checkpoint
from outrider.models.loading.hub import Source, explained
from outrider.models.loading.lora.adapter import Adapter
from outrider.models.loading.lora.opening import adapter_digest, open_adapter
from outrider.models.loading.settings import ignored_generation_settings
from outrider.shapes import MOST_DRAFT_NODES
from outrider.startup.draft_method import DraftMethod, DraftWeights
from outrider.text.vocabulary import Vocabulary
from outrider.version import __version__
from outrider.workers.assembly import LanguageModel, WorkerConfig
from outrider.workers.drafters.interface import Drafter

log = logging.getLogger(__name__)

_WINDOWED_MAX_LEN = 131072
_ALWAYS_VISIBLE = ("<tool_call>", "</tool_call>")  # for clients that send raw prompts, and read the calls themselves


@dataclass(frozen=True)
class ModelSetup:
    config: EngineConfig
    target: Checkpoint  # with the adapter's tokenizer, if it has one
    adapter: Adapter | None
    draft: DraftWeights
    drafters: tuple[type[Drafter], ...]
    template: ChatTemplate
    vocabulary: Vocabulary
    defaults: SamplingDefaults
    reasoning: ReasoningConfig | None  # as given for the server

    @classmethod
    def open(cls, config: EngineConfig) -> "ModelSetup":
        """Checks all that can be checked before the long downloads."""
        base = Checkpoint.open(config.model, config.revision, config.trust_remote_code)
        _check_context_length(config, base)
        adapter, target = open_adapter(config.lora, base, config.revision) if config.lora else (None, base)
        if config.chat_template:
            target.tokenizer.chat_template = _chat_template(config.chat_template)
        reasoning, defaults = _reasoning(config), _defaults(target)
        template = ChatTemplate(
            target.tokenizer,
            allow_control_tokens=config.allow_control_tokens,
            reasoning_markers=(reasoning.start, reasoning.end) if reasoning else (),
            tool_parser=config.tool_call_parser,
            reasoning_parser=config.reasoning_parser,
        )
        method = DraftMethod.open(config, base)
        draft = _fit_draft_to_adapter(method.weights, target, adapter) if adapter else method.weights
        _check_features(config, target, draft)
        with explained(f"cannot use the tokenizer of {target.name}"):
            vocabulary = _vocabulary(target, template.tool_format)
        for checkpoint in (draft, target):  # the smaller download first
            # On a cluster, each host downloads its own weights.
            if isinstance(checkpoint, Checkpoint) and checkpoint.source.on_hub and not config.ray_address:
                checkpoint.source.fetch_weights()
                checkpoint.check_weights()
        return cls(config, target, adapter, draft, method.drafters, template, vocabulary, defaults, reasoning)

    @property
    def head_may_reside(self) -> bool:
        """Whether the drafter is a head that can run in the target's process."""
        return isinstance(self.draft, Head) and isinstance(self.target.config, ModelConfig)

    @property
    def has_resident_head(self) -> bool:
        return self.head_may_reside and self.config.draft_device == "shared"

    @property
    def replica_counts(self) -> dict[Role, int]:
        """How many workers of each role get processes of their own."""
        return self.config.replica_counts | ({"draft": 0} if self.has_resident_head else {})

    def worker(self, role: Role) -> WorkerConfig:
        config, own = self.config, self.target if role == "target" else self.draft
        quantization = config.quantization if role == "target" else config.draft_quantization or config.quantization
        max_len = config.max_model_len or max(
            self.target.config.max_positions, _WINDOWED_MAX_LEN if config.window else 0
        )
        if isinstance(own, Checkpoint) and (not config.window or config.window.size > own.config.max_positions):
            max_len = min(max_len, own.config.max_positions)
        # A drafter's first step also takes the tokens that the last round committed.
        catch_up_rows = config.longest_draft + 1 if role == "draft" else 0
        limits = StepLimits(
            config.max_num_seqs, 1 + config.most_tree_rows, catch_up_rows, MOST_DRAFT_NODES if catch_up_rows else 0
        )
        origins: tuple[Source, ...] = ()
        if own and config.ray_address:
            origins = (own.source, self.target.source) if isinstance(own, Head) else (own.source,)
        source: LanguageModel | Head[HeadConfig] | None
        if isinstance(own, Checkpoint):
            adapter = self.adapter if role == "target" else None
            source = LanguageModel(own.folder, own.config, own.source.trusted, adapter)
        else:
            source = own
        return WorkerConfig(
            role=role,
            source=source,
            vocabulary=self.vocabulary,
            window=config.window,
            max_len=max_len,
            flags=config,
            format=WeightFormat(quantization),
            cpu_format=WeightFormat.INT8
            if role == "draft" and not config.draft_quantization and _is_smaller(own, self.target)
            else None,
            max_nodes=1 + config.most_tree_rows,
            threads=config.threads,
            drafters=self.drafters if role == "draft" else (),
            ranks=config.tensor_parallel_size if role == "target" else 1,
            deterministic=config.deterministic and role == "target",
            graphs=None if config.enforce_eager else limits,
            taps=self.draft.config.layers if role == "target" and isinstance(self.draft, Head) else (),
            origins=origins,
            head=self.worker("draft") if role == "target" and self.has_resident_head else None,
        )

    def target_digest(self) -> str:
        """Tells versions of the target apart, its adapter included."""
        return self.target.digest() + (adapter_digest(self.adapter) if self.adapter else "")

    def served(self, max_model_len: int, kernels: str) -> ServedModel:
        config, target = self.config, self.target
        identity: tuple[object, ...] = (
            __version__,
            self.target_digest(),
            config.quantization,
            config.window,
            self.reasoning,
            kernels,
            config.tensor_parallel_size,
            self.template.tool_format.names,
            self.template.reasoning_format,
        )
        if config.allow_control_tokens:
            identity += ("allow_control_tokens",)
        if config.has_fp8_cache:
            identity += ("fp8_cache",)
        return ServedModel(
            name=config.served_model_name or config.model,
            tokenizer=target.tokenizer,
            template=self.template,
            vocabulary=self.vocabulary,
            defaults=self.defaults,
            reasoning=self.reasoning,
            max_model_len=max_model_len,
            max_draft_len=config.longest_draft,
            request_timeout=config.request_timeout,
            fingerprint="fp_" + hashlib.sha256(repr(identity).encode()).hexdigest()[:12],
        )


def _fit_draft_to_adapter(draft: DraftWeights, target: Checkpoint, adapter: Adapter) -> DraftWeights:
    """A head borrows the target's embedding and output matrix, as merged. A draft model stays as it is."""
    if isinstance(draft, Head):
        return replace(draft, target=replace(draft.target, adapter=adapter))
    if draft and draft.config.vocab_size < target.vocab_size:
        raise StartupError(
            f"{draft.name} embeds {draft.config.vocab_size} tokens, but the adapter's tokenizer has {target.vocab_size}"
        )
    return draft


def _check_context_length(config: EngineConfig, target: Checkpoint) -> None:
    if config.window:
        flag, positions = "--attention-window", config.window.size
    else:
        flag, positions = "--max-model-len", config.max_model_len or 0
    if positions > target.config.max_positions:
        raise StartupError(f"{flag} is above the {target.config.max_positions} positions of {config.model}")


def _is_smaller(draft: DraftWeights, target: Checkpoint) -> bool:
    """A smaller drafter loses almost nothing at int8. One of the target's size is best kept at its precision."""
    ours, theirs = draft and draft.config, target.config
    return isinstance(ours, ModelConfig) and ours.hidden_size < theirs.hidden_size


def _is_recurrent(draft: DraftWeights) -> bool:
    shape = draft and draft.config
    return isinstance(shape, ModelConfig) and shape.cache_groups()[-1].kind == "recurrent"


def _check_features(config: EngineConfig, target: Checkpoint, draft: DraftWeights) -> None:
    """Refuse a flag that these models would ignore."""
    if config.draft_ahead and not (isinstance(draft, Checkpoint) and isinstance(draft.config, ModelConfig)):
        raise StartupError("--draft-ahead needs a native draft model as --draft")
    if config.draft_ahead and _is_recurrent(draft):
        raise StartupError(f"--draft-ahead needs a draft model without recurrent layers, and {config.draft} has some")
    if isinstance(target.config, ModelConfig):
        target.config.cache_groups(ranks=config.tensor_parallel_size)  # raises unless the ranks divide its heads
    for model, flag in ((target, "quantization"), (draft, "draft_quantization")):
        native_only = {
            f"--{flag.replace('_', '-')} int8": getattr(config, flag) == "int8",
            "--attention-window": config.window,
            "--tensor-parallel-size": model is target and config.tensor_parallel_size > 1,
            "--deterministic": model is target and config.deterministic,
            f"--kv-cache-dtype {config.kv_cache_dtype}": model is target and config.has_fp8_cache,
            "--draft lookahead": config.lanes,
            "--medusa-choices": config.choices,
            "--draft-width above 1": (config.draft_width or 1) > 1,
        }
        for feature, is_set in native_only.items():
            if is_set and isinstance(model, Checkpoint) and isinstance(model.config, GenericConfig):
                raise StartupError(
                    f"{feature} needs a native model, and {model.name} runs on transformers: {model.config.reason}"
                )


def _chat_template(file_or_text: str) -> str:
    try:
        text = file_or_text if "{" in file_or_text else Path(file_or_text).read_text(encoding="utf-8-sig")
        _compile_jinja_template(text)
    except (OSError, UnicodeError, jinja2.TemplateError) as error:
        raise StartupError(f"cannot use --chat-template: {error}") from error
    return text


def _vocabulary(target: Checkpoint, style: ToolFormat) -> Vocabulary:
    added = target.tokenizer.get_added_vocab()
    eos = {*target.eos_token_ids, *(added[token] for token in style.end_tokens if token in added)}
    return Vocabulary.of(target.tokenizer, target.vocab_size, eos, _ALWAYS_VISIBLE, style.literals)


def _reasoning(config: EngineConfig) -> ReasoningConfig | None:
    if (given := config.reasoning_config) is None:
        return None
    try:
        return ReasoningConfig.parse(json.loads(given) if isinstance(given, str) else dict(given))
    except (ValueError, InvalidRequestError) as error:
        raise StartupError(f"cannot use --reasoning-config: {error}") from error


def _defaults(checkpoint: Checkpoint) -> SamplingDefaults:
    fields = {name: checkpoint.generation.get(name) for name in SamplingDefaults.model_fields}
    if ignored := ", ".join(ignored_generation_settings(checkpoint.generation, fields)):
        log.warning("these settings in the generation_config.json of %s are not applied: %s", checkpoint.name, ignored)
    if isinstance(top_k := fields["top_k"], float) and top_k.is_integer():
        fields["top_k"] = int(top_k)
    try:
        return SamplingDefaults.parse(fields)
    except InvalidRequestError as error:
        raise StartupError(f"cannot use the generation_config.json of {checkpoint.name}: {error}") from error
