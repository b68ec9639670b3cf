import pytest
import torch
import transformers

from outrider.kernels import _native
from outrider.kernels.cpu import CpuKernels
from outrider.kernels.reference import ReferenceKernels
from tests.support.tiny import save_model

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


@pytest.fixture(scope="session")
def target(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("target"))


@pytest.fixture(scope="session")
def draft(tmp_path_factory):
    """Right about the target's next token some of the time."""
    return save_model(tmp_path_factory.mktemp("draft"), noise=0.012)


@pytest.fixture(params=_native.instruction_sets())
def cpu(request):
    return CpuKernels(2, request.param)


@pytest.fixture(params=["reference", *_native.instruction_sets()])
def kernels(request):
    return ReferenceKernels(torch.device("cpu")) if request.param == "reference" else CpuKernels(2, request.param)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
