"""Pack the wheels that the check needs on a host that has only torch, Triton, transformers, pytest and xdist."""

import argparse
import platform
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / ".wheels"
MOST_BYTES = 64 << 20  # for the wheels and the source tree together

_PYTHON = (3, 12)
_PLATFORMS = [f"manylinux{glibc}_x86_64" for glibc in ("_2_31", "_2_28", "_2_27", "_2_24", "_2_17", "2014")]
# Each with what it requires beyond such a host. pip cannot work that out without downloading torch too.
_PACKAGES = {
    "cachetools": [],
    "cryptography": ["cffi", "pycparser"],
    "grpcio": [],
    "jsonschema": ["attrs", "jsonschema-specifications", "referencing", "rpds-py"],
    "llguidance": [],
    "prometheus-client": [],
    "protobuf": [],
    "psutil": [],
    "pydantic": ["annotated-types", "pydantic-core", "typing-extensions", "typing-inspection"],
    "pytest-asyncio": [],
    "pytest-timeout": [],
    "xgrammar": ["apache-tvm-ffi"],
}
NAMES = [name for package, needs in _PACKAGES.items() for name in (package, *needs)]


def install(folder: Path, target: Path) -> str:
    """Unpack the wheels, which is all that these need, and say what was done."""
    wheels = sorted(folder.glob("*.whl"))
    if not wheels:
        return "none were packed"
    if (sys.version_info[:2], sys.platform, platform.machine()) != (_PYTHON, "linux", "x86_64"):
        return "not used: they are for Python 3.12 on x86-64 Linux"
    for wheel in wheels:
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(target)
    return f"{len(wheels)} were installed"


def _download(folder: Path) -> None:
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:"]
    command += ["--implementation=cp", "--python-version={}.{}".format(*_PYTHON)]
    command += [f"--platform={name}" for name in _PLATFORMS]
    if subprocess.run([*command, f"--constraint={ROOT / 'constraints.txt'}", f"--dest={folder}", *NAMES]).returncode:
        sys.exit("pip could not download the wheels")


def _tree_bytes() -> int:
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    files = [ROOT / name for name in subprocess.check_output(command, cwd=ROOT, text=True).split("\0")]
    return sum(file.stat().st_size for file in files if file.is_file())


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    with tempfile.TemporaryDirectory() as fresh:  # so that no wheel of an older version stays
        _download(Path(fresh))
        shutil.rmtree(FOLDER, ignore_errors=True)
        shutil.copytree(fresh, FOLDER)
    wheels, tree = sum(wheel.stat().st_size for wheel in FOLDER.iterdir()), _tree_bytes()
    print(f"{FOLDER} has {wheels / 2**20:.1f} MiB of wheels, and the source tree is {tree / 2**20:.1f} MiB")
    if wheels + tree > MOST_BYTES:
        sys.exit(f"together they are above the limit of {MOST_BYTES >> 20} MiB")


if __name__ == "__main__":
    main()
