"""Sizing every cache group from the memory that is free."""

from dataclasses import dataclass
from types import SimpleNamespace

import pytest

from outrider.config import EngineConfig
from outrider.errors import StartupError
from outrider.pages import PAGE_SIZE, CacheGroup, Window
from outrider.startup.cache_sizes import fit_batch, largest_batch, longest_context, size_groups
from outrider.workers.runtime.memory import Footprint

MIB, GIB = 2**20, 2**30
FULL = CacheGroup("full", unit_bytes=MIB)
HYBRID = [FULL, CacheGroup("recurrent", unit_bytes=144 * MIB)]
SLIDING = [FULL, CacheGroup("windowed", window=Window(1024, 0), unit_bytes=5 * MIB)]


def sizes(groups, spare_gib, on_gpu=True, roles=("target",), **flags):
    """Each role is on a device of its own, where the weights and the headroom leave `spare_gib`."""
    config = EngineConfig(model="any", gpu_memory_utilization=1, **flags)
    by_role = groups if isinstance(groups, dict) else dict.fromkeys(roles, groups)
    setup = SimpleNamespace(
        config=config, worker=lambda role: SimpleNamespace(max_len=131072, cache_groups=by_role[role])
    )
    free, total = int(spare_gib * GIB) + (GIB if on_gpu else GIB // 2), 999 * GIB if on_gpu else 0
    found = size_groups(setup, {role: [Footprint(role, free, 0, MIB // PAGE_SIZE, total)] for role in roles})
    return found if len(roles) > 1 else found["target"]


def test_a_dense_model_has_all_the_memory_for_pages():
    assert sizes([FULL], 18) == [18 * 1024]
    assert sizes([FULL], 18, kv_cache_tokens=1000) == [63]


def test_states_take_what_a_full_batch_can_use_but_at_most_half():
    assert sizes(HYBRID, 100) == [100 * 1024 - 208 * 144, 3 * 64 + 16]
    assert sizes(HYBRID, 18) == [9 * 1024, 64]
    assert sizes(HYBRID, 100, on_gpu=False) == [131072 // PAGE_SIZE, 64 + 16]


def test_states_may_have_the_memory_that_a_requested_pool_leaves():
    assert sizes(HYBRID, 18, kv_cache_tokens=16 * 1024) == [1024, 17 * 1024 // 144]


def test_windowed_layers_cost_a_window_for_each_sequence_and_not_the_context():
    pages, windowed = sizes(SLIDING, 18, max_num_seqs=4)
    assert windowed * PAGE_SIZE < (4 + 16) * 1100 + 4200
    assert pages * PAGE_SIZE > 131072  # where pools of one size would have held 49,152 tokens
    groups = [group._replace(size=size) for group, size in zip(SLIDING, (pages, windowed), strict=True)]
    assert longest_context(EngineConfig(model="any"), groups, 131072, reach=2064) == 131072


def test_a_windowed_pool_is_no_larger_than_a_requested_one():
    assert sizes(SLIDING, 18, kv_cache_tokens=512) == [32, 32]


@pytest.mark.parametrize("window", [4096, 131072])
@pytest.mark.parametrize("spare_gib", [1, 4, 12])
def test_windows_never_leave_a_shorter_context_than_pools_of_one_size_would(window, spare_gib):
    pages, windowed = sizes([FULL, SLIDING[1]._replace(window=Window(window, 0))], spare_gib)
    assert pages >= spare_gib * 1024 // 6
    assert windowed <= pages
    assert pages + 5 * windowed <= spare_gib * 1024


def test_the_flag_lifts_a_cpus_limit_on_a_windowed_pool():
    assert sizes(SLIDING, 100, on_gpu=False)[1] * PAGE_SIZE == 32768
    assert sizes(SLIDING, 100, on_gpu=False, kv_cache_tokens=262144)[1] * PAGE_SIZE > 64 * 1024


def test_a_drafter_with_full_attention_can_follow_a_target_that_has_only_windows():
    groups = {"target": [SLIDING[1]._replace(unit_bytes=MIB)], "draft": [FULL]}
    assert sizes(groups, 100, roles=groups, max_num_seqs=1, draft="any")["draft"] == [131072 // PAGE_SIZE]


def test_a_drafter_can_follow_all_of_its_targets():
    found = sizes(HYBRID, 100, on_gpu=False, roles=("target", "draft"), data_parallel_size=2, draft="any")
    assert found["draft"] == [2 * size for size in found["target"]]


def test_memory_for_no_state_at_all_stops_the_start():
    with pytest.raises(StartupError, match=r"recurrent states 0\.1 GiB.*try --quantization int8"):
        sizes(HYBRID, 0.1)


@pytest.mark.parametrize(("states", "batch"), [(1, 1), (8, 6), (64, 48), (80, 64)])
def test_some_states_are_kept_for_the_prefix_cache(states, batch, caplog):
    assert largest_batch(EngineConfig(model="any"), [FULL, CacheGroup("recurrent", states)]) == batch
    assert ("--max-num-seqs is lowered" in caplog.text) == (batch < 64)


@dataclass(frozen=True)
class OneTarget:
    config: EngineConfig
    groups: list[CacheGroup]

    def worker(self, role):
        return SimpleNamespace(max_len=131072, cache_groups=self.groups)


def fitted(groups, spare_gib, on_gpu=True, **flags):
    """The batch and the sizes, where the usual headroom leaves `spare_gib`. Logits take 1.25 GiB for 1,024 rows."""
    config = EngineConfig(model="any", gpu_memory_utilization=1, **flags).placed(on_gpu)
    footprint = Footprint("GPU", int((spare_gib + 2.25) * GIB), 0, MIB // PAGE_SIZE, 999 * GIB * on_gpu, 2**17)
    setup, found = fit_batch(OneTarget(config, groups), {"target": [footprint]})
    sized = [group._replace(size=size) for group, size in zip(groups, found["target"], strict=True)]
    return largest_batch(setup.config, sized), found["target"]


def test_a_gpu_runs_256_sequences_by_default_and_keeps_memory_for_their_logits():
    assert fitted([FULL], 18) == (256, [18 * 1024 - 1280])
    assert fitted([FULL], 18, max_num_seqs=64) == (64, [18 * 1024])
    assert fitted([FULL], 18, on_gpu=False)[0] == 64


@pytest.mark.parametrize(("groups", "spare_gib"), [([FULL], 1), ([FULL], 9), (HYBRID, 18), (SLIDING, 4)])
def test_where_memory_is_short_the_default_is_64(groups, spare_gib):
    assert fitted(groups, spare_gib) == fitted(groups, spare_gib, max_num_seqs=64)


def test_a_pool_that_was_asked_for_is_not_refused_for_the_sake_of_a_large_batch():
    assert fitted([FULL], 18, kv_cache_tokens=18 * 1024 * PAGE_SIZE) == (64, [18 * 1024])
    assert fitted([FULL], 18, kv_cache_tokens=18 * 1024 * PAGE_SIZE, max_num_seqs=256) == (256, [18 * 1024])


@pytest.mark.parametrize(("flags", "warns"), [({}, False), ({"max_num_seqs": 256}, True)])
def test_states_limit_a_large_batch_with_a_warning_only_if_it_was_asked_for(flags, warns, caplog):
    batch, (_, states) = fitted(HYBRID, 50, **flags)
    assert 64 < batch == states - 16 < 256
    assert ("--max-num-seqs is lowered" in caplog.text) == warns


def test_windows_follow_the_larger_batch():
    batch, (_, windowed) = fitted(SLIDING, 200)
    assert batch == 256
    assert windowed * PAGE_SIZE > 256 * 1024
