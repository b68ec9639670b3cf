import importlib
import sys

import pytest

from tests.gpu.conftest import slow_without_gpu


@slow_without_gpu
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("name", "last"), [("gpu_kernels", "acceptance"), ("gpu_round", "transformers")])
def test_a_benchmark_runs_to_its_end(name, last, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [name, "--toy"])
    importlib.import_module(f"benchmarks.{name}").main()
    assert capsys.readouterr().out.splitlines()[-1].startswith(last)
