"""A training run from prompts to a saved head. Started again, it goes on from where it was stopped."""

import hashlib
import json
import pickle
import random
import shutil
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import save_file

from outrider.bench.prompts import read_prompts
from outrider.config import EngineConfig
from outrider.errors import OutriderError, first_line
from outrider.kernels import select_kernels
from outrider.models.config import ModelConfig
from outrider.models.heads.files import Target
from outrider.models.loading.lora.adapter import Adapter
from outrider.models.loading.lora.opening import adapter_digest
from outrider.pages import pages_for
from outrider.startup.model_setup import ModelSetup
from outrider.training.answers import Example, answer_all
from outrider.training.corpus import Corpus
from outrider.training.eagle import Eagle
from outrider.training.heads import HeadSpec, Medusa, Redrafter, TrainableHead
from outrider.training.settings import Method, TrainSettings
from outrider.training.trainer import DivergedError, Trainer
from outrider.workers.assembly import load_model
from outrider.workers.runtime.resources import usable_cores

METHODS: Mapping[Method, type[TrainableHead]] = {"eagle3": Eagle, "medusa": Medusa, "redrafter": Redrafter}

_FORMAT = 1
_MOST_HELD_OUT = 256
_MAY_CHANGE = (
    "model",
    "lora",
    "prompts",
    "output",
    "answers",
    "epochs",
    "max_minutes",
    "learning_rate",
    "device",
    "revision",
)


class Result(NamedTuple):
    accepted_length: float
    with_shuffled_features: float


def train(settings: TrainSettings, report: Callable[[str], None] = lambda _: None) -> Result:
    texts = [prompt.text for prompt in read_prompts(settings.prompts)]
    work = settings.output / "unfinished"
    if (settings.output / "config.json").exists() and not work.exists():
        raise OutriderError(f"{settings.output} already holds a checkpoint: choose another --output")
    device, setup = _device(settings), _open_target(settings)
    settings.output.mkdir(parents=True, exist_ok=True)
    answers = answer_all(setup, texts, settings.answers or settings.output / "answers.jsonl", settings.max_tokens)
    examples = [example for example in answers if len(example.answer) > 1]
    if len(examples) < 2:
        raise OutriderError(f"training needs at least 2 different prompts with answers, and has {len(examples)}")
    random.Random(settings.seed).shuffle(examples)
    held_out = min(max(1, int(settings.held_out * len(examples))), _MOST_HELD_OUT)
    _check_resumable(work, settings, examples, setup.adapter)

    kind, shape = METHODS[settings.method], setup.target.config
    layers, worker = kind.layers(shape.layer_count), setup.worker("target")
    corpus = Corpus(
        examples,
        layers=[*layers, shape.layer_count],
        hidden_size=shape.hidden_size,
        path=work / "hidden_states.bin",
        load=lambda: load_model(
            worker, select_kernels(device, usable_cores(), len(setup.vocabulary)), pages_for(worker.max_len)
        ),
    )
    torch.manual_seed(settings.seed)
    head = kind(_head_spec(setup, corpus, held_out, layers, settings, device)).to(device)
    trainer, state_file = Trainer(head, corpus, held_out, settings), work / "state.pt"
    if state_file.exists():
        try:
            trainer.load_state_dict(torch.load(state_file, map_location=device, weights_only=True))
        except (RuntimeError, pickle.UnpicklingError, EOFError, KeyError) as error:
            raise OutriderError(f"cannot resume from {state_file}: {first_line(error)}") from None
        report(f"resuming at {trainer.progress:.0%}")

    def save() -> None:
        _write_atomically(state_file, lambda new: torch.save(trainer.state_dict(), new))

    report(f"{len(examples) - held_out} answers to train on, and {held_out} held out")
    try:
        trainer.run(save, report)
    except DivergedError:
        state_file.unlink(missing_ok=True)  # the saved state would diverge again
        raise
    _export(head, settings)
    result = Result(trainer.accepted_length(), trainer.accepted_length(shuffled=True))
    shutil.rmtree(work)
    return result


def _write_atomically(file: Path, write: Callable[[Path], object]) -> None:
    """A run that is killed leaves the old file or the new, never a part."""
    write(new := file.with_suffix(".new"))
    new.replace(file)


def _device(settings: TrainSettings) -> torch.device:
    if settings.device == "cuda" and not torch.cuda.is_available():
        raise OutriderError("--device cuda needs a GPU and a CUDA build of torch")
    return torch.device("cuda" if settings.device != "cpu" and torch.cuda.is_available() else "cpu")


def _open_target(settings: TrainSettings) -> ModelSetup:
    flags = {name: getattr(settings, name) for name in ("model", "revision", "lora", "quantization", "device")}
    setup = ModelSetup.open(EngineConfig(**flags))
    max_len = min(settings.max_model_len, setup.target.config.max_positions)
    return replace(setup, config=replace(setup.config, max_model_len=max_len))


def _check_resumable(work: Path, settings: TrainSettings, examples: Sequence[Example], adapter: Adapter | None) -> None:
    """Records this run's settings. An earlier run's files can be resumed only with the same data and head."""
    run = {"format": _FORMAT} | {name: value for name, value in asdict(settings).items() if name not in _MAY_CHANGE}
    run["set of answers"] = hashlib.sha256(json.dumps(examples).encode()).hexdigest()
    run["adapter"] = adapter_digest(adapter) if adapter else None
    work.mkdir(exist_ok=True)
    if not (file := work / "run.json").exists():
        _write_atomically(file, lambda new: new.write_text(json.dumps(run)))
    earlier = json.loads(file.read_text())
    for name in run:
        if earlier.get(name) != run[name]:
            raise OutriderError(f"the run in {work} has another {name}: go back to that, or remove the folder")


def _head_spec(
    setup: ModelSetup,
    corpus: Corpus,
    held_out: int,
    layers: tuple[int, ...],
    settings: TrainSettings,
    device: torch.device,
) -> HeadSpec:
    target = Target(setup.target.folder, setup.target.config, setup.adapter)
    counts = Counter(token for example in corpus.examples[held_out:] for token in example.answer)
    # Among tokens that never came up, a low id is the better bet.
    ranked = sorted(range(len(setup.vocabulary)), key=lambda token: -counts[token])
    vocabulary = torch.tensor(sorted(ranked[: settings.draft_vocab_size]), device=device)
    sample = corpus.batch(range(held_out, len(corpus.examples))[:16], device)
    logit_scale = target.config.logit_scale if isinstance(target.config, ModelConfig) else 1
    return HeadSpec(
        depth=settings.depth,
        layers=layers,
        layer_count=target.config.layer_count,
        embedding=target.embedding().to(device, copy=True),
        vocabulary=vocabulary,
        output=target.output_matrix().to(device)[vocabulary].float() * logit_scale,
        scales=sample.states[sample.is_answer].square().mean(0).sqrt().clamp(min=1e-4),
    )


def _export(head: TrainableHead, settings: TrainSettings) -> None:
    config: dict[str, Any]
    config, tensors = head.export()
    stored = {
        name: t.detach().to("cpu", torch.bfloat16 if t.is_floating_point() else None) for name, t in tensors.items()
    }
    save_file(
        {name: tensor.contiguous() for name, tensor in stored.items()}, settings.output / head.FILE, {"format": "pt"}
    )
    config |= {"base_model_name_or_path": settings.model, "torch_dtype": "bfloat16"}
    (settings.output / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    shutil.copymode(settings.output / "config.json", settings.output / head.FILE)  # safetensors makes it private
