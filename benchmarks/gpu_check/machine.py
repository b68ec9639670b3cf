"""Print this machine's hardware and versions as JSON, in a process that ends so that it holds no GPU memory."""

import importlib.metadata
import importlib.util
import json
import os
import platform
import re
import subprocess
from pathlib import Path

import torch

from outrider.version import __version__
from outrider.workers.runtime.cuda import cuda_obstacle

_PACKAGES = ("torch", "triton", "transformers", "numpy", "grpcio", "protobuf", "xgrammar", "llguidance", "ray")


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "absent"


def _output(*command: str) -> str:
    try:
        return subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL, timeout=30).strip()
    except (OSError, subprocess.SubprocessError):
        return "unknown"


def describe() -> dict[str, str]:
    info = Path("/proc/cpuinfo")
    processor = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    gpu = torch.cuda.get_device_properties(0) if torch.cuda.is_available() else None
    return {
        "GPU": f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GiB, sm_{gpu.major}{gpu.minor}" if gpu else "none",
        "Driver": _output("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader").partition("\n")[0],
        "CPU": f"{processor[1] if processor else platform.machine()}, {os.cpu_count()} threads, {memory >> 30} GiB",
        "Outrider": f"{__version__}, commit {_output('git', 'describe', '--always', '--dirty')}",
        "C extension": "built" if importlib.util.find_spec("outrider.kernels._native") else "absent",
        "Python": platform.python_version(),
        "CUDA of torch": torch.version.cuda or "none",
        "CUDA": cuda_obstacle() or "works",
    } | {package: _version(package) for package in _PACKAGES}


if __name__ == "__main__":
    print(json.dumps(describe()))
