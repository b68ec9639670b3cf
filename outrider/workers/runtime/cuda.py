"""Why torch cannot use this host's GPUs. Ray counts them through NVML, whether or not torch can."""

import ctypes
import warnings

import torch

_FIRST_DRIVERS = {11: 450, 12: 525, 13: 580}  # by major version of CUDA


def cuda_obstacle() -> str | None:
    """None if torch can use a GPU. It creates no CUDA context, so it takes none of a GPU's memory."""
    if not torch.version.cuda and not torch.version.hip:
        return f"torch {torch.__version__} is built without CUDA; install a CUDA build of it"
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if torch.cuda.is_available():
            return None
    needed, supported = int((torch.version.cuda or "0").partition(".")[0]), _driver_cuda_version()
    if supported and supported[0] < needed:
        release = f" to {_FIRST_DRIVERS[needed]} or later" if needed in _FIRST_DRIVERS else ""
        return (
            f"the NVIDIA driver supports CUDA up to {supported[0]}.{supported[1]}, but torch {torch.__version__} is "
            f"built for CUDA {torch.version.cuda}; update the driver{release}, or install a build of torch for "
            f"CUDA {supported[0]}"
        )
    cause = " ".join(str(caught[0].message).split()).partition(" (Triggered internally")[0] if caught else None
    return f"torch cannot start CUDA: {cause or 'it finds no driver or no device'}"


def _driver_cuda_version() -> tuple[int, int] | None:
    version = ctypes.c_int()
    try:
        failed = ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return None
    return None if failed else (version.value // 1000, version.value % 1000 // 10)
