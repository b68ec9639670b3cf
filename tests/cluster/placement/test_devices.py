import pytest

from outrider.cluster.placement.devices import assign_devices
from outrider.config import EngineConfig
from outrider.errors import StartupError
from outrider.startup.model_setup import ModelSetup
from outrider.workers.runtime.memory import Footprint, pool_pages

GIB = 2**30


@pytest.mark.parametrize(
    ("gpus", "flags", "ranks", "draft"),
    [
        (0, {}, (0,), 0),
        (0, {"tensor_parallel_size": 2}, (0, 0), 0),
        (1, {}, (0.5,), 0.5),
        (1, {"draft_device": "cpu"}, (1,), 0),
        (1, {"device": "cpu"}, (0,), 0),
        (1, {"device": "cpu", "draft_device": "cuda"}, (0,), 1),
        (2, {}, (1,), 1),
        (2, {"draft_device": "shared"}, (0.5,), 0.5),
        (2, {"tensor_parallel_size": 2}, (0.5, 1), 0.5),
        (3, {"tensor_parallel_size": 2}, (1, 1), 1),
    ],
)
def test_who_gets_which_gpus(gpus, flags, ranks, draft):
    assert assign_devices(EngineConfig(model="any", **flags), gpus, draft_has_weights=True) == (ranks, draft, False)


@pytest.mark.parametrize(("reach", "ranks", "draft"), [((2, 0), (1,), 0), ((0, 2), (0,), 1), ((1, 1), (1,), 1)])
def test_a_role_counts_only_the_gpus_of_its_own_hosts(reach, ranks, draft):
    config = EngineConfig(model="any", placement={role: {"resources": {role: 1}} for role in ("target", "draft")})
    assert assign_devices(config, 2, True, {"target": reach[0], "draft": reach[1]}) == (ranks, draft, False)


@pytest.mark.parametrize(
    ("gpus", "flags", "expected"),
    [
        (1, {}, ((1,), 0, True)),
        (2, {}, ((1,), 1, False)),
        (2, {"draft_device": "shared"}, ((1,), 0, True)),
        (2, {"tensor_parallel_size": 2}, ((1, 1), 0, True)),
        (2, {"data_parallel_size": 2}, ((1,), 0, True)),
        (1, {"draft_device": "cpu"}, ((1,), 0, False)),
        (0, {}, ((0,), 0, False)),
        (0, {"draft_device": "shared"}, ((0,), 0, True)),
    ],
)
def test_a_head_that_shares_the_targets_device_resides_in_its_process(gpus, flags, expected):
    assert assign_devices(EngineConfig(model="any", **flags), gpus, True, head_may_reside=True) == expected


def test_a_drafter_without_weights_takes_no_gpu():
    assert assign_devices(EngineConfig(model="any"), 2, draft_has_weights=False) == ((1,), 0, False)


@pytest.mark.parametrize(
    ("gpus", "flags", "message"),
    [
        (0, {"device": "cuda"}, "--device cuda needs 1 GPU, but there is none"),
        (2, {"tensor_parallel_size": 4}, "--tensor-parallel-size 4 needs 4 GPUs, but there are 2"),
        (2, {"tensor_parallel_size": 2, "draft_device": "cuda"}, "2 with --draft-device cuda needs 3 GPUs"),
        (0, {"draft_device": "shared"}, "needs a target on a GPU"),
    ],
)
def test_too_few_gpus_are_named(gpus, flags, message):
    with pytest.raises(StartupError, match=message):
        assign_devices(EngineConfig(model="any", **flags), gpus, draft_has_weights=True)


def test_heads_that_the_size_does_not_divide_are_named(target):
    with pytest.raises(StartupError, match="--tensor-parallel-size 3 does not divide the model's 4 attention heads"):
        ModelSetup.open(EngineConfig(model=target, tensor_parallel_size=3))


def on_gpu(free, weights):
    return Footprint("GPU", free * GIB, weights * GIB, kv_bytes_per_token=2**16, gpu_bytes=80 * GIB)  # 1 MiB a page


def test_a_gpus_pool_is_what_its_utilisation_leaves():
    assert pool_pages([on_gpu(80, 16)], None, 2**31, 0.9) == (72 - 16 - 1) * 1024
    assert pool_pages([on_gpu(70, 16)], None, 2**31, 0.5) == (30 - 16 - 1) * 1024  # others hold 10 of the 40
    assert pool_pages([on_gpu(80, 16), on_gpu(80, 2)], None, 2**31, 0.9) == (72 - 18 - 2) * 512
    assert pool_pages([on_gpu(80, 16)], 60 * 2**14, 2**31, 0.5) == 60 * 1024  # a size that is given overrides it
    with pytest.raises(StartupError, match=r"72\.0 GiB is free, but the weights need 141\.0.*--tensor-parallel-size"):
        pool_pages([on_gpu(80, 140)], None, 2**31, 0.9)
