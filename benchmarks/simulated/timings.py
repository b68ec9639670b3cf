"""The stated times, and their scaling to this host's speed. All are estimates: none was measured on a GPU.

They are those of an H100 beside a reference host. On that host, release 0.1.0 decodes about 125 tokens a second without
a drafter, which is what counting its transfers and launches suggests for a GPU server. A host that takes twice as long
for a round's work gets a device that is twice as slow.
"""

import statistics
import time
from typing import NamedTuple

import numpy as np
import torch

REFERENCE_PROBE_SECONDS = 0.0002
_PAUSE = 0.006  # seconds, like a verify pass

HOST_COSTS = {"replays": 20e-6, "kernels": 25e-6, "uploads": 15e-6, "downloads": 15e-6, "waits": 5e-6, "events": 5e-6}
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
    """This host's time for the probe, over the reference's. It takes the mean, since a shared core's speed flickers."""
    _probe_seconds()  # the first calls load code
    return statistics.fmean(_probe_seconds() for _ in range(repeats)) / REFERENCE_PROBE_SECONDS


def _probe_seconds() -> float:
    """A burst of small array operations after a pause, as in a round. Changing it invalidates the reference's time.

    A tight loop would not do: a virtual machine that loses its caches in the pause is ten times slower at this than
    when it repeats it.
    """
    time.sleep(_PAUSE)
    started, numbers = time.thread_time(), np.arange(8)
    pages, _ = np.divmod(np.repeat(numbers[numbers] + numbers, 2), 16)
    packed = torch.from_numpy(np.concatenate([np.maximum(pages, pages.max()), numbers]))
    torch.cat([packed.index_select(0, packed[:4]), packed + packed]).view(-1).numpy().tolist()
    return time.thread_time() - started
