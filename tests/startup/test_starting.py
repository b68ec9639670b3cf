"""What a start says, and what it withstands."""

import asyncio
import contextlib
import logging
import os
import re
import shutil
import warnings
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch

from outrider.cluster import placement
from outrider.cluster.placement.devices import can_use_gpus
from outrider.cluster.placement.janitor import MARKER
from outrider.cluster.placement.private_ray import private_ray
from outrider.config import EngineConfig
from outrider.errors import StartupError
from outrider.startup.launch import _start_workers
from outrider.startup.model_setup import ModelSetup
from outrider.startup.start_log import StartLog
from outrider.startup.worker_loading import load_workers
from outrider.wire.transport import Access, Endpoint
from outrider.workers.runtime import cuda
from outrider.workers.runtime.memory import Footprint
from outrider.workers.runtime.process import WorkerProcess
from tests.support.server import wait_until


def test_a_phase_is_logged_once_and_repeated_with_its_latest_progress(caplog):
    caplog.set_level(logging.INFO, "outrider.start")
    with StartLog("reading", repeat_seconds=0.01) as start_log:
        for share in (1, 2, 3):
            start_log.report(f"loading ({share}%)")
        wait_until(lambda: any(re.fullmatch(r"loading \(3%\), \d+ s so far", line) for line in caplog.messages))
    assert [line for line in caplog.messages if "so far" not in line] == ["reading", "loading (1%)"]


class WorkerOnGpu:
    role, endpoint = "target", Endpoint("", "")

    async def fetch(self):
        pass

    async def footprints(self):
        return [Footprint("GPU", 2**36, 2**20, 256, gpu_bytes=2**36)]

    async def serve(self, pages, on_progress):
        on_progress(0.5)
        on_progress(1.0)

    async def serve_colocated(self, config):
        return self.endpoint


@pytest.mark.parametrize("eager", [False, True])
async def test_a_gpu_says_when_it_compiles_and_captures(target, eager):
    setup, phases = ModelSetup.open(EngineConfig(model=target, enforce_eager=eager)), []
    await load_workers(setup, {"target": [WorkerOnGpu()]}, phases.append)
    assert phases[-2] == "loading the weights and compiling GPU kernels (50%)"
    assert phases[-1].startswith("capturing CUDA graphs") != eager


@pytest.mark.parametrize(("gpu_share", "batch"), [(0, 64), (0.5, 256)])
async def test_the_workers_get_the_default_batch_of_the_targets_device(target, gpu_share, batch, monkeypatch):
    async def reserve(*_):
        return {"target": [[SimpleNamespace(gpu_share=gpu_share)]], "draft": [[SimpleNamespace(gpu_share=1)]]}

    # The real modules import Ray, which only a private Ray's start may do.
    actors = SimpleNamespace(WorkerActors=lambda role, process, config, *_: config)
    monkeypatch.setattr(placement, "actors", actors, raising=False)
    monkeypatch.setattr(placement, "slots", SimpleNamespace(reserve=reserve), raising=False)
    setup, pools = await _start_workers(ModelSetup.open(EngineConfig(model=target, draft=target)), print)
    assert {setup.config.max_num_seqs, *(config.graphs.requests for [config] in pools.values())} == {batch}


@pytest.fixture
def old_driver(monkeypatch):
    def is_available():
        warnings.warn("CUDA initialization: The NVIDIA driver on your system is too old", stacklevel=1)
        return False

    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", is_available)
    monkeypatch.setattr(cuda, "_driver_cuda_version", lambda: (12, 4))
    return r"the NVIDIA driver supports CUDA up to 12\.4, .* CUDA 13\.0; update the driver to 580"


@pytest.mark.parametrize("flags", [{"device": "cuda"}, {"device": "cpu", "draft_device": "cuda"}])
def test_an_old_driver_is_an_error_where_a_gpu_is_asked_for(old_driver, flags):
    with pytest.raises(StartupError, match=f"device cuda cannot be met: {old_driver}"):
        can_use_gpus(EngineConfig(model="any", **flags), True, cuda.cuda_obstacle)


@pytest.mark.parametrize("device", ["auto", "cpu"])
def test_an_old_driver_is_a_warning_where_the_choice_is_ours(old_driver, caplog, device):
    assert not can_use_gpus(EngineConfig(model="any", device=device), True, cuda.cuda_obstacle)
    assert bool(re.search(f"running on the CPU.*{old_driver}", caplog.text)) == (device == "auto")


def test_a_worker_on_another_host_checks_its_own_driver(old_driver, target):
    process = WorkerProcess(ModelSetup.open(EngineConfig(model=target)).worker("target"), gpu=True, processes_on_host=1)
    with pytest.raises(StartupError, match=old_driver):
        process.footprint()


async def freeze_agents(frozen):
    """As a busy machine does, before they have chosen their ports."""
    while len(frozen) < 2:
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                is_agent = any(word.endswith(("/agent.py", "/agent/main.py")) for word in process.cmdline()[:3])
                if is_agent and process not in frozen and process.parent().ppid() == os.getpid():
                    process.suspend()
                    frozen.append(process)
        await asyncio.sleep(0.01)


async def test_ray_outlasts_slow_agents_shows_ranks_their_gpus_and_keeps_a_dead_workers_log(target, monkeypatch, capfd):
    """One test, since each Ray takes seconds to start. Its GPUs are only numbers."""

    class Rank(WorkerProcess):
        def footprint(self):
            return os.environ["CUDA_VISIBLE_DEVICES"].split(","), self._device.index

        def serve(self, *_):
            os.write(2, b"Fatal: injected\n")
            os._exit(1)

    monkeypatch.setenv("RAY_OVERRIDE_RESOURCES", '{"GPU": 2}')
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    setup, frozen = ModelSetup.open(EngineConfig(model=target, tensor_parallel_size=2)), []
    freezing, forks = asyncio.create_task(freeze_agents(frozen)), []
    os.register_at_fork(before=lambda: forks.append(1))
    with pytest.raises(StartupError, match=r"the target worker died while starting.*Fatal: injected") as raised:
        async with private_ray():
            from outrider.cluster.placement import actors, slots

            await asyncio.wait_for(freezing, 60)
            assert not forks  # where gRPC is in use, a forked child can abort before it has become Ray's process
            folder = Path(frozen[0].environ()[MARKER])
            [ranks] = (await slots.reserve(setup.config, False, lambda: None, print))["target"]
            worker = actors.WorkerActors("target", Rank, setup.worker("target"), ranks, Access("secret"))
            await worker.fetch()
            (visible, first), (also_visible, second) = await worker.footprints()
            assert (sorted(visible), also_visible, first, second) == (["3", "5"], visible, 0, 1)
            capfd.readouterr()
            await worker.serve(1)

    assert capfd.readouterr().out == ""
    assert_only_logs_are_left(folder, Path(str(raised.value).rpartition(" are in ")[2]))


def assert_only_logs_are_left(folder, kept):
    assert not folder.exists()
    assert any("Fatal: injected" in file.read_text() for file in kept.glob("worker-*.err"))
    shutil.rmtree(kept)
