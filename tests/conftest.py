"""Nothing here may import what tests/gpu has to run without."""

import importlib.util
import json
import os
import random

import pytest
import torch

from tests.support.interpreter import use_interpreter

if not torch.cuda.is_available():
    use_interpreter()

import transformers

from outrider.kernels.reference import ReferenceKernels
from tests.support.tiny import CORPUS, save_model

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)  # its threads wait for each other by spinning, which on busy cores takes minutes

BUILT = importlib.util.find_spec("outrider.kernels._native")
INSTRUCTION_SETS = importlib.import_module("outrider.kernels._native").instruction_sets() if BUILT else ["portable"]


def pytest_collection_modifyitems(items):
    """The folders with long files go first, so that parallel runs end together."""
    long = ("server", "placement", "parallel", "startup", "training")
    quick = ("cluster", "requests", "scheduling", "speculation", "grammars", "models", "loading", "workers", "runtime")
    items.sort(key=lambda item: (item.path.parent.name in quick, item.path.parent.name not in long))


def cpu_kernels(instruction_set):
    from outrider.kernels.cpu import CpuKernels

    return CpuKernels(2, instruction_set)


@pytest.fixture(scope="session")
def target(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("target"))


@pytest.fixture(scope="session")
def draft(tmp_path_factory):
    """Right about the target's next token some of the time."""
    return save_model(tmp_path_factory.mktemp("draft"), noise=0.012)


@pytest.fixture(scope="session")
def roomy(tmp_path_factory):
    """A target and a drafter with room for the description of the tools."""
    return [save_model(tmp_path_factory.mktemp("m"), noise=noise, max_position_embeddings=1024) for noise in (0, 0.008)]


@pytest.fixture(scope="session")
def deep(tmp_path_factory):
    """A target with layers enough for EAGLE-3's usual three, and room for the description of tools."""
    return save_model(tmp_path_factory.mktemp("deep"), num_hidden_layers=8, max_position_embeddings=1024)


@pytest.fixture(scope="session")
def pupil(tmp_path_factory):
    """A target that is simple enough for a head to learn in seconds."""
    return save_model(tmp_path_factory.mktemp("pupil"), max_position_embeddings=1024, branch_scale=0.05)


@pytest.fixture(scope="session")
def lessons(pupil, tmp_path_factory):
    """Settings whose answers are generated once, by whichever run comes first."""
    folder, rng = tmp_path_factory.mktemp("lessons"), random.Random(0)
    texts = (" ".join(rng.choices(CORPUS[0].split(), k=rng.randint(2, 9))) for _ in range(160))
    (folder / "prompts.jsonl").write_text("".join(json.dumps({"prompt": text}) + "\n" for text in texts))
    files = {"prompts": folder / "prompts.jsonl", "answers": folder / "answers.jsonl"}
    return {"model": pupil, "max_tokens": 40, "draft_vocab_size": 250, "epochs": 6, "held_out": 0.1, **files}


@pytest.fixture(scope="session")
def trained(lessons, tmp_path_factory):
    """For each method, a head's folder and the figures that training reported."""
    from outrider.training.run import METHODS, train
    from outrider.training.settings import TrainSettings

    folders = {method: tmp_path_factory.mktemp(method) for method in METHODS}
    return {m: (str(f), train(TrainSettings(method=m, output=f, **lessons))) for m, f in folders.items()}


@pytest.fixture(params=INSTRUCTION_SETS)
def cpu(request):
    return cpu_kernels(request.param)


@pytest.fixture(params=["reference", *INSTRUCTION_SETS])
def kernels(request):
    return ReferenceKernels(torch.device("cpu")) if request.param == "reference" else cpu_kernels(request.param)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
