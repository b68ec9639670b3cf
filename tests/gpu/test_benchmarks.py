import importlib
import sys

import pytest

from benchmarks import gpu_kernels
from tests.support.gpu import slow_without_gpu


@slow_without_gpu
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("name", "last"), [("gpu_kernels", "acceptance"), ("gpu_round", "transformers")])
def test_a_benchmark_runs_to_its_end(name, last, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [name, "--toy"])
    importlib.import_module(f"benchmarks.{name}").main()
    assert capsys.readouterr().out.splitlines()[-1].startswith(last)


def test_a_case_that_fails_loses_no_other_and_fails_the_benchmark(monkeypatch, capsys):
    def cases(bench):
        yield "broken", 1, lambda kernels: 1 / 0
        yield "whole", 1, lambda kernels: dict

    monkeypatch.setattr(sys, "argv", ["gpu_kernels", "--toy"])
    monkeypatch.setattr(gpu_kernels, "CASES", [cases])
    with pytest.raises(SystemExit, match=r"failed: broken$"):
        gpu_kernels.main()
    assert capsys.readouterr().out.splitlines()[-1].startswith("whole")
