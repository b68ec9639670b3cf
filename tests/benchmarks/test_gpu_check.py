"""`make gpu-check`, at toy sizes."""

import os
import re
import subprocess
import sys
from importlib.metadata import requires

import psutil
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from benchmarks.gpu_check import wheels
from benchmarks.gpu_check.cases import Case, Harness
from benchmarks.gpu_check.report import TOY_NOTICE, write_report
from benchmarks.gpu_check.results import Results
from benchmarks.gpu_check.steps import GRACE, STEPS, run_step
from benchmarks.gpu_check.synthetic import TOY, Synthetic
from tests.support.local import local_engine

ON_THE_HOST = {"torch", "triton", "transformers", "numpy", "pytest"}


async def measured(tmp_path, draft, cases):
    synthetic, results = Synthetic(TOY, tmp_path), Results.of("model", tmp_path)
    async with local_engine(synthetic.target(), draft(synthetic)) as local:
        for case in cases:
            await Harness(local.engine, [], synthetic, results, on_gpu=False).measure(case)
    return results


@pytest.mark.parametrize("draft", [Synthetic.draft_model, Synthetic.eagle_head])
async def test_synthetic_checkpoints_give_the_known_tokens_at_the_stated_acceptance(tmp_path, draft):
    results = await measured(tmp_path, draft, [Case(4, 4), Case(2, 4, guided=True)])
    held = {check["claim"] for check in results.read("check") if check["holds"]}
    assert results.failures == []
    assert {"drafts are accepted at the synthetic rate", "the output fits the schema"} <= held
    window = results.read("case")[0]["window"]
    assert 3 < 1 + window["accepted"] / window["drafts"] < 4  # 3.4 for independent guesses that are 80% right
    rows = re.findall(r"^\| batch .*", write_report(tmp_path).read_text(), re.MULTILINE)
    assert ["synthetic acceptance 80%" in row for row in rows] == [True] * 4


async def test_the_checks_notice_another_acceptance_rate_and_a_grammar_that_is_ignored(tmp_path, monkeypatch):
    monkeypatch.setattr(Case, "options", lambda case: {"temperature": 0, "speculation": {"draft_len": 4}})
    results = await measured(tmp_path, lambda _: "ngram", [Case(1, 4, guided=True)])
    assert [failure["claim"] for failure in results.failures] == [
        "the tokens are those that the target was built to give",
        "the output fits the schema",
        "drafts are accepted at the synthetic rate",
    ]


def test_a_command_that_fails_or_hangs_loses_no_other_and_leaves_no_process(tmp_path):
    results = Results.of("kernels", tmp_path)
    run_step({"fails": ["-c", "exit('no good')"], "works": ["-c", "print(42)"]}, 200, results, os.environ, dict)
    # Whenever the deadline comes, the interrupt finds it asleep or ends it before it has a child.
    hangs = "import subprocess, sys, time; subprocess.Popen([*sys.orig_argv[:2], 'import time; time.sleep(999)', "
    hangs += "sys.argv[1]]); time.sleep(999)"
    run_step({"hangs": ["-c", hangs, str(tmp_path)]}, 1, results, os.environ, dict)

    outcomes = [(check["subject"], check["holds"], check["found"]) for check in results.read("check")]
    assert outcomes == [
        ("fails", False, "exit status 1"),
        ("works", True, "exit status 0"),
        ("hangs", False, "stopped at its deadline of 1 s"),
    ]
    assert [p for p in psutil.process_iter(["cmdline"]) if str(tmp_path) in (p.info["cmdline"] or [])] == []
    report = write_report(tmp_path).read_text()
    assert "| `kernels` | Kernel benchmarks | **failed** |" in report
    assert "no good\n42\n" in report


def test_the_steps_fit_ten_minutes_each_and_thirty_in_all():
    seconds = [step.seconds + 2 * GRACE for step in STEPS.values()]
    assert max(seconds) < 600
    assert sum(seconds) <= 1800


def test_the_wheels_are_pinned_and_include_what_they_require():
    pins = re.findall(r"^([\w.-]+)==", (wheels.ROOT / "constraints.txt").read_text(), re.MULTILINE)
    assert set(wheels.NAMES) <= set(map(canonicalize_name, pins))
    needs = [Requirement(text) for name in wheels.NAMES for text in requires(name) or []]
    names = {canonicalize_name(r.name) for r in needs if not r.marker or r.marker.evaluate({"python_version": "3.12"})}
    assert names <= {*wheels.NAMES, *ON_THE_HOST}


def test_the_engine_steps_import_neither_ray_nor_a_web_server():
    script = "import sys; sys.modules.update(dict.fromkeys(sys.argv[1:])); import benchmarks.gpu_check.serving"
    absent = ["ray", "fastapi", "starlette", "uvicorn", "outrider.kernels._native"]
    subprocess.run([sys.executable, "-c", script, *absent], cwd=wheels.ROOT, check=True)


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_the_whole_check_passes_at_toy_sizes(tmp_path):
    command = [sys.executable, "-m", "benchmarks.gpu_check", "--toy", "--results", tmp_path]
    subprocess.run(command, cwd=wheels.ROOT, check=True)
    report = (tmp_path / "report.md").read_text()
    assert TOY_NOTICE in report
    assert report.count("| passed |") == len(STEPS)
    assert "batch 16, drafts of 0 by the schedule" in report
    for process in ("coordinator", "target worker", "draft worker"):
        assert f"{process}, host, Python functions" in report
