"""The host's side of the GPU path, on the CPU's kernels."""

import threading
from collections import Counter

from outrider.kernels import transfer
from outrider.kernels.cpu import CpuKernels


class QueuingKernels(CpuKernels):
    """It claims that waits are dear, so drafts are grown on the device."""

    queues_work = True

    def __init__(self, _config=None):
        super().__init__(2)


def count_traffic(local, monkeypatch):
    """A list that fills with a Counter for each call of a worker: its role, waits, transfers and bytes downloaded."""
    calls, current = [], threading.local()

    def counting(kind, real):
        def counted(*arguments):
            counts = getattr(current, "counts", Counter())
            counts.update({kind: 1, "downloaded": arguments[0].nbytes if kind == "downloads" else 0})
            return real(*arguments)

        return counted

    def recording(role, real):
        def call(request):
            current.counts = Counter({role: 1, "tasks": len(request.tasks), "steps": len(request.steps.ids)})
            calls.append(current.counts)
            return real(request)

        return call

    for name, kind in {"wait": "waits", "_staged": "uploads", "download": "downloads"}.items():
        monkeypatch.setattr(transfer, name, counting(kind, getattr(transfer, name)))
    for role, host in local.hosts.items():
        method = "verify" if role == "target" else "propose"
        setattr(host.worker, method, recording(role, getattr(host.worker, method)))
    return calls
