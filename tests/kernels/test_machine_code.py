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


@pytest.mark.timeout(900)
@pytest.mark.parametrize("model", ["Llama-3.1-8B", pytest.param("Qwen3-32B", marks=pytest.mark.slow)])
@pytest.mark.parametrize("capability", [pytest.param(80, marks=pytest.mark.slow), 90])
def test_every_kernel_compiles_and_none_spills_while_decoding(capability, model, tmp_path):
    command = [sys.executable, "-m", "tests.support.compile_kernels", str(capability), model]
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    compiled = [*map(json.loads, subprocess.check_output(command, cwd=ROOT, env=environment).splitlines())]

    source = "".join(path.read_text() for path in (ROOT / "outrider/kernels/gpu").glob("*.py"))
    assert {entry["kernel"] for entry in compiled} == set(re.findall(r"^ +(_\w+)\[.*\]\(", source, re.MULTILINE))
    assert [entry for entry in compiled if entry["shared"] > MOST_SHARED] == []
    assert [entry for entry in compiled if entry["phase"] == "decode" and entry["spilled"]] == []
