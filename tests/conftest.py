"""Nothing here may import what tests/gpu has to run without."""

import importlib.util
import os

import pytest
import torch

from tests.support.interpreter import use_interpreter

if not torch.cuda.is_available():
    use_interpreter()

import transformers

from outrider.kernels.reference import ReferenceKernels
from tests.support.tiny import save_model

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)  # its threads wait for each other by spinning, which on busy cores takes minutes

BUILT = importlib.util.find_spec("outrider.kernels._native")
INSTRUCTION_SETS = importlib.import_module("outrider.kernels._native").instruction_sets() if BUILT else ["portable"]


def pytest_collection_modifyitems(items):
    """The folders with long files go first, so that parallel runs end together."""
    long = ("server", "placement", "parallel", "startup")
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


@pytest.fixture(params=INSTRUCTION_SETS)
def cpu(request):
    return cpu_kernels(request.param)


@pytest.fixture(params=["reference", *INSTRUCTION_SETS])
def kernels(request):
    return ReferenceKernels(torch.device("cpu")) if request.param == "reference" else cpu_kernels(request.param)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
