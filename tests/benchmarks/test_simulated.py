"""The simulated device's arithmetic, on a clock that moves only when it is told to."""

import contextlib

import pytest

from benchmarks.simulated.device import Clock, Device, Timeline

COSTS = {"replays": 1, "kernels": 2, "waits": 0}


class ManualClock(Clock):
    time = worked = 0

    def now(self):
        return self.time

    def cpu(self):
        return self.worked

    def work(self, seconds):
        self.time += seconds
        self.worked += seconds

    def sleep_until(self, moment):
        self.time = max(self.time, moment)


@pytest.fixture
def clock():
    return ManualClock()


@pytest.fixture
def open_timeline(tmp_path):
    with contextlib.ExitStack() as opened:
        yield lambda: opened.enter_context(contextlib.closing(Timeline(tmp_path / "device")))


def test_the_host_runs_ahead_and_a_wait_hides_emulation_unless_it_overruns(clock, open_timeline):
    timeline = open_timeline()
    device = Device(timeline, COSTS, clock=clock)
    with device.phase("verify"):
        with device.operation(10, "replays"):  # from 1 to 11
            clock.work(6)
        clock.work(12)
        with device.operation(20, "replays"):  # queued at 14 by the virtual clock, although the real one says 20
            clock.work(3)
        assert (device.queue_end, timeline.busy_until(24)) == (34, 20)
        device.wait()
        assert clock.time == 34
        with device.phase("draft"):
            with device.operation(2, "replays"):  # from 35 to 37
                clock.work(7)
            device.wait()
    counts = {key: count for key, count in device.counts().items() if count}
    verify = {"replays": 2, "waits": 1, "device": 30, "cpu": 23, "emulation": 9}
    draft = {"replays": 1, "waits": 1, "device": 2, "cpu": 8, "emulation": 7, "overrun": 5}
    assert counts == {("verify", k): v for k, v in verify.items()} | {("draft", k): v for k, v in draft.items()}


def test_nested_operations_add_their_scaled_times_and_are_one_launch(clock, open_timeline):
    device = Device(open_timeline(), COSTS, scale=2, clock=clock)
    with device.operation(0, "replays"):
        for _ in range(3):
            with device.operation(5, "kernels", launches=10):
                device.launch("kernels")
        with pytest.raises(RuntimeError, match="cannot wait"):
            device.wait()
    assert (clock.time, device.queue_end) == (2, 32)
    assert device.counts() == {("other", "replays"): 1, ("other", "device"): 30, ("other", "emulation"): 0}


def test_processes_share_a_queue_and_an_operation_cannot_end_before_its_last_launch(clock, open_timeline):
    timeline = open_timeline()
    first = Device(timeline, COSTS, clock=clock)
    with first.operation(5, "kernels", launches=10):
        pass
    with first.operation(10):
        pass
    second = Device(open_timeline(), COSTS, clock=clock)
    with second.operation(4, "replays"):
        pass
    first.wait()
    assert (clock.time, second.queue_end, timeline.busy_until(100)) == (30, 34, 19)
