"""Builds the CPU kernels. Everything else about the package is in pyproject.toml."""

from glob import glob

from setuptools import Extension, setup

kernels = Extension(
    "outrider.kernels._native",
    sources=sorted(glob("outrider/kernels/csrc/*.c")),
    depends=sorted(glob("outrider/kernels/csrc/*.h")),
    # A compiler that fused multiplies and adds at will could round one row differently from another.
    extra_compile_args=["-O3", "-std=gnu11", "-ffp-contract=off", "-fno-math-errno", "-pthread", "-g0"],
    extra_link_args=["-pthread"],
    libraries=["m"],
    py_limited_api=True,
    optional=True,  # without a compiler the package installs anyway, and runs on the torch reference
)

setup(ext_modules=[kernels], options={"bdist_wheel": {"py_limited_api": "cp311"}})
