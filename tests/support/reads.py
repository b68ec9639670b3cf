"""Watching when the host reads tensors, which on a GPU it must not do before it has waited."""

import collections
import contextlib
import sys
from pathlib import Path
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

from outrider.kernels import transfer
from tests.support.gpu import HAS_GPU

READS = {"item", "tolist", "numpy", "cpu", "__bool__", "__int__", "__float__", "__index__", "nonzero"}


class Reads(TorchFunctionMode):
    """Counts our own code's reads of tensors, by how many waits came before them."""

    def __init__(self):
        super().__init__()
        self.waits, self.reads = 0, collections.Counter()

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        caller = Path(sys._getframe(1).f_code.co_filename)
        if getattr(function, "__name__", "") in READS and "outrider" in caller.parts[-4:]:
            self.reads[self.waits] += 1
        return function(*arguments, **keywords or {})


@contextlib.contextmanager
def watching_reads():
    """On a GPU, anything that synchronises before the first `transfer.wait` also raises."""
    spy, real = Reads(), transfer.wait

    def wait(device):
        spy.waits += 1
        _on_synchronising("default")
        real(device)

    _on_synchronising("error")
    try:
        with mock.patch.object(transfer, "wait", wait), spy:
            yield spy
    finally:
        _on_synchronising("default")


def _on_synchronising(mode):
    if HAS_GPU:
        torch.cuda.set_sync_debug_mode(mode)
