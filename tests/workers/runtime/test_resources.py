import pytest
import torch

from outrider.errors import StartupError
from outrider.workers.runtime.memory import Footprint, pool_pages
from outrider.workers.runtime.resources import free_memory, usable_cores

GIB = 2**30


def footprint(device, free, weights):
    return Footprint(device, int(free * GIB), int(weights * GIB), kv_bytes_per_token=2**16)  # 1 MiB a page


def test_the_default_pool_is_half_of_what_the_weights_leave():
    assert pool_pages([footprint("a", 8.5, 3), footprint("a", 8.5, 1)], None, 10**9) == 1024
    assert pool_pages([footprint("a", 8.5, 3), footprint("b", 2.5, 1)], None, 10**9) == 512
    assert pool_pages([footprint("a", 8.5, 3)], None, 100) == 7


def test_workers_that_fit_apart_may_not_fit_together():
    assert pool_pages([footprint("a", 5, 3), footprint("b", 5, 3)], 160, 0) == 10
    with pytest.raises(StartupError, match=r"5\.0 GiB is free, but the weights need 6\.5 GiB.*--quantization"):
        pool_pages([footprint("a", 5, 3), footprint("a", 5, 3)], 160, 0)


def test_a_pool_that_is_too_large_names_its_flag():
    with pytest.raises(StartupError, match="lower --kv-cache-tokens"):
        pool_pages([footprint("a", 5, 3)], 10**6, 0)


def test_a_containers_limits_count(tmp_path):
    (tmp_path / "memory.max").write_text("1000000\n")
    (tmp_path / "memory.stat").write_text("anon 300000\nfile 600000\n")
    (tmp_path / "cpu.max").write_text("50000 100000\n")
    assert (free_memory(torch.device("cpu"), tmp_path), usable_cores(tmp_path)) == (700000, 1)
    (tmp_path / "memory.max").write_text("max\n")
    assert free_memory(torch.device("cpu"), tmp_path) > 1000000
