"""A wheel, built from the source distribution and used outside the checkout."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def build(kind, source, into, env=None):
    code = f"from setuptools import build_meta; build_meta.build_{kind}({str(into)!r})"
    subprocess.run(
        [sys.executable, "-c", code], cwd=source, env=os.environ | (env or {}), check=True, capture_output=True
    )
    [built] = into.iterdir()
    return built


@pytest.mark.slow
@pytest.mark.parametrize("compiler", ["cc", "/no/compiler"])
def test_the_wheel_generates_with_or_without_a_compiler(tmp_path, target, compiler):
    shutil.copytree(ROOT, tmp_path / "checkout", ignore=shutil.ignore_patterns(".*", "build", "*.so", "*.egg-info"))
    shutil.unpack_archive(build("sdist", tmp_path / "checkout", tmp_path / "sdist"), tmp_path / "source")
    [source] = (tmp_path / "source").iterdir()
    with zipfile.ZipFile(build("wheel", source, tmp_path / "wheel", {"CC": compiler})) as wheel:
        wheel.extractall(tmp_path / "site")

    # A bare environment keeps an editable install of the checkout from supplying what the wheel lacks.
    path = os.pathsep.join([str(tmp_path / "site"), *(entry for entry in sys.path if entry.endswith("site-packages"))])
    flags = ["--draft", target, "--draft-len-schedule", "1:2", "--prompt", "a", "--max-tokens", "30"]
    python = tmp_path / "bare" / "bin" / "python"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    command = [python, "-m", "outrider", "generate", target, *flags]
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "drafted tokens" in done.stderr
    assert ("this will be slow" in done.stderr) == (compiler != "cc")
