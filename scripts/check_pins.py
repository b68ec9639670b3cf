"""Checks that constraints.txt can be installed from PyPI alone, on every platform and Python that we support.

An environment that has a CPU build of torch cannot show this, because that build requires neither Triton nor CUDA.
uv resolves from the packages' metadata, so nothing large is downloaded.
"""

import itertools
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).parents[1]
CONSTRAINTS = ROOT / "constraints.txt"
PLATFORMS = ("x86_64-manylinux_2_31", "aarch64-manylinux_2_31")  # the oldest for which llguidance has wheels
PYTHONS = ("3.11", "3.12", "3.13")
LEFT_TO_TORCH = ("nvidia-", "cuda-")


def names(requirements: str) -> set[str]:
    return {re.sub(r"[-_.]+", "-", name).lower() for name in re.findall(r"^([\w.-]+)==", requirements, re.MULTILINE)}


def problem(platform: str, python: str) -> str | None:
    command = [sys.executable, "-m", "uv", "pip", "compile", "pyproject.toml", "--extra", "dev", "--quiet"]
    command += ["--constraint", str(CONSTRAINTS), "--python-platform", platform, "--python-version", python]
    command += ["--no-config", "--only-binary", ":all:"]
    resolved = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    if resolved.returncode:
        return resolved.stderr.strip()
    unpinned = names(resolved.stdout) - names(CONSTRAINTS.read_text())
    if missing := sorted(name for name in unpinned if not name.startswith(LEFT_TO_TORCH)):
        return f"{CONSTRAINTS.name} has no version for {', '.join(missing)}"
    return None


def main() -> int:
    targets = list(itertools.product(PLATFORMS, PYTHONS))
    with ThreadPoolExecutor() as pool:
        problems = list(pool.map(lambda target: problem(*target), targets))
    for (platform, python), found in zip(targets, problems, strict=True):
        print(f"Python {python} on {platform}: {found or 'resolves'}")
    return int(any(problems))


if __name__ == "__main__":
    sys.exit(main())
