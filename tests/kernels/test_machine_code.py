"""The Triton kernels compile for real GPUs, at real shapes, within what those have."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
MOST_SHARED = 99 << 10  # bytes: the least that any GPU from sm_80 on allows a block


def compiled_kernels(capability, models, cache):
    command = [sys.executable, "-m", "tests.support.compile_kernels", str(capability), *models]
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(cache)}
    return [*map(json.loads, subprocess.check_output(command, cwd=ROOT, env=environment).splitlines())]


def assert_they_fit(compiled):
    source = "".join(path.read_text() for path in (ROOT / "outrider/kernels/gpu").glob("*.py"))
    assert {entry["kernel"] for entry in compiled} == set(re.findall(r"^ +(\w+)\[.*\]\(", source, re.MULTILINE))
    assert [entry for entry in compiled if entry["shared"] > MOST_SHARED] == []
    assert [entry for entry in compiled if entry["phase"] == "decode" and entry["spilled"]] == []


@pytest.mark.timeout(900)
def test_every_kernel_compiles_and_none_spills_while_decoding(tmp_path):
    assert_they_fit(compiled_kernels(90, ["Qwen3.5-35B-A3B"], tmp_path))


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("capability", [80, 90])
def test_the_same_holds_at_the_shapes_of_every_family(capability, tmp_path):
    assert_they_fit(compiled_kernels(capability, [], tmp_path))
