"""Regenerate outrider/wire from proto/, or with --check, fail if it is out of date."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parent.parent


def generate(into: Path) -> None:
    outputs = [f"--{kind}_out={into}" for kind in ("python", "grpc_python")]
    outputs += [f"--{kind}_out=quiet:{into}" for kind in ("mypy", "mypy_grpc")]
    sources = [f"outrider/wire/{path.name}" for path in sorted((ROOT / "proto").glob("*.proto"))]
    plugins = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    command = [sys.executable, "-m", "grpc_tools.protoc", "-Ioutrider/wire=proto", *outputs, *sources]
    subprocess.run(command, cwd=ROOT, env=os.environ | {"PATH": plugins}, check=True)


def contents(root: Path) -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in (root / "outrider/wire").glob("*_pb2*.py*")}


if __name__ == "__main__":
    if "--check" in sys.argv:
        with tempfile.TemporaryDirectory() as fresh:
            generate(Path(fresh))
            if contents(Path(fresh)) != contents(ROOT):
                sys.exit("outrider/wire is out of date: run `make protos`")
    else:
        generate(ROOT)
