"""The stated times, and their scaling to this host's speed. All are estimates: none was measured on a GPU.

They are those of an H100 beside the reference host, the Zen 3 on which release 0.1.0's `benchmarks.coordinator`
measured 1.6, 12 and 78 ms a round. A host that runs Python twice as slowly gets a device that is twice as slow.
"""

import statistics
import time
from typing import NamedTuple

# The loop's time on a Zen 4, divided by how that benchmark's figures there compare with the three above.
REFERENCE_LOOP_SECONDS = 0.0117

HOST_COSTS = {"replays": 20e-6, "kernels": 25e-6, "uploads": 15e-6, "downloads": 15e-6, "waits": 5e-6}
"""The seconds of host time for each. An eager torch operation is really called, on the CPU, and costs what it takes."""

_KERNELS_PER_LAYER = 10  # two norms, four matrices, the gate, and three for attention


class PassTime(NamedTuple):
    """A model's pass in milliseconds, with its output matrix and the draw.

    Reading the weights sets a floor. Beyond it, rows take their arithmetic at 600 TFLOPS. Each further sequence adds
    the reading of 500 tokens of KV at 3 TB/s.
    """

    name: str
    floor: float
    fixed: float
    per_row: float
    per_sequence: float
    layers: int

    def seconds(self, rows: int, sequences: int) -> float:
        """`rows` includes a bucket's padding."""
        return (max(self.floor, self.fixed + self.per_row * rows) + self.per_sequence * (sequences - 1)) / 1000

    @property
    def eager_launches(self) -> int:
        return self.layers * _KERNELS_PER_LAYER

    def __str__(self) -> str:
        formula = f"max({self.floor}, {self.fixed} + {self.per_row} rows) + {self.per_sequence} (sequences - 1) ms"
        return f"{self.name} takes {formula}, and without a graph {self.eager_launches} launches"


TARGET = PassTime("An 8B target's pass", floor=6.0, fixed=2.0, per_row=0.025, per_sequence=0.02, layers=32)
DRAFT_MODEL = PassTime("A 1B drafter's step", floor=1.5, fixed=0.6, per_row=0.004, per_sequence=0.005, layers=16)
HEAD = PassTime("A head's step", floor=0.4, fixed=0.15, per_row=0.0013, per_sequence=0.0007, layers=1)


def host_scale(repeats: int) -> float:
    """This host's time for the loop, over the reference's. It takes the mean, since a shared core's speed flickers."""
    return statistics.fmean(loop_seconds() for _ in range(repeats)) / REFERENCE_LOOP_SECONDS


def loop_seconds() -> float:
    """Changing this loop invalidates the reference's time."""
    started, table = time.thread_time(), {}
    for index in range(20_000):
        row = [index, index + 1, index % 7]
        table[index % 512] = (sum(row), len(row), f"{index}")
    return time.thread_time() - started
