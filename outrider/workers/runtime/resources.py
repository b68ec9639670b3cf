"""How much memory and how many cores a worker may use, within a container's limits."""

import contextlib
import math
import os
import socket
from pathlib import Path

import psutil
import torch

_CGROUP = Path("/sys/fs/cgroup")


def hardware_name(device: torch.device) -> str:
    if device.type == "cuda":
        return f"GPU {torch.cuda.get_device_properties(device).uuid}"
    return f"the CPU of {socket.gethostname()}"


def free_memory(device: torch.device, cgroup: Path = _CGROUP) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    free = psutil.virtual_memory().available
    with contextlib.suppress(OSError, ValueError, KeyError):  # no cgroup, or a limit of "max"
        usage = dict(line.split() for line in (cgroup / "memory.stat").read_text().splitlines())
        free = min(free, int((cgroup / "memory.max").read_text()) - int(usage["anon"]))
    return free


def usable_cores(cgroup: Path = _CGROUP) -> int:
    """Physical cores: a second thread on a core only competes for its vector units."""
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    with contextlib.suppress(AttributeError):
        cores = min(cores, len(os.sched_getaffinity(0)))
    with contextlib.suppress(OSError, ValueError):
        quota, period = map(int, (cgroup / "cpu.max").read_text().split())
        cores = min(cores, math.ceil(quota / period))
    return cores
