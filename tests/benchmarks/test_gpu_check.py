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
from benchmarks.gpu_check.profiles import covered, traffic_in
from benchmarks.gpu_check.report import TOY_NOTICE, write_report
from benchmarks.gpu_check.results import Results
from benchmarks.gpu_check.steps import GRACE, STEPS, run_step
from benchmarks.gpu_check.synthetic import TOY, Synthetic
from benchmarks.gpu_check.traffic import Calls, Traffic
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
    assert ["synthetic acceptance 80%" in row for row in rows] == [True] * 6


async def test_the_checks_notice_another_acceptance_rate_and_a_grammar_that_is_ignored(tmp_path, monkeypatch):
    monkeypatch.setattr(Case, "options", lambda case: {"temperature": 0, "speculation": {"draft_len": 4}})
    results = await measured(tmp_path, lambda _: "ngram", [Case(1, 4, guided=True)])
    assert [failure["claim"] for failure in results.failures] == [
        "the tokens are those that the target was built to give",
        "the output fits the schema",
        "drafts are accepted at the synthetic rate",
    ]


@pytest.mark.parametrize(
    ("calls", "failures"),
    [
        ({"target": {(1, 2, 1, 2): 9, (1, 3, 1, 2): 1}}, 0),
        ({"target": {(1, 2, 1, 2): 9, (2, 2, 1, 2): 1}}, 1),  # a single round with another wait
        ({"target": {(1, 4, 1, 2): 9}}, 1),
        ({"target": {(1, 2, 1, 1): 9}}, 1),  # the draft is no graph
        ({"target": {}}, 2),
        ({"target": {(1, 1, 1, 1): 9}, "draft": {(1, 2, 1, 1): 9}}, 0),
        ({"target": {(1, 1, 1, 1): 9}, "draft": {(4, 8, 4, 4): 9}}, 2),  # a wait and a graph for each step
    ],
)
def test_the_checks_notice_another_wait_transfer_or_graph(tmp_path, monkeypatch, calls, failures):
    monkeypatch.setattr(Harness, "_scheduled", lambda *_: None)
    harness = Harness(None, [], None, Results.of("eagle", tmp_path), on_gpu=True)
    calls = {role: Calls({Traffic(*counts): n for counts, n in each.items()}) for role, each in calls.items()}
    harness._check_graphs(Case(256, 4), calls)
    harness._check_waits(Case(256, 4), calls)
    assert len(harness.results.failures) == failures


def test_the_device_is_busy_for_the_time_of_both_workers_kernels(tmp_path):
    results, traffic = Results.of("model", tmp_path), Traffic(1, 2, 1, 1)._asdict()
    window = dict.fromkeys(["tokens", "drafts", "accepted", "plan", "propose", "verify", "commit"], 1)
    window |= {"coordinator_cpu": 1, "rounds": 100, "seconds": 1}
    fields = {"overall": 1, "warm_up": 1, "acceptance": None, "peak_gpu_bytes": 0}
    results.add("case", name="batch 1", window=window, traffic={"target": traffic, "draft": traffic}, **fields)
    kernels = {"target": [(0.02, 0.025), (0, 0.005), (0.001, 0.002), (0.004, 0.007)], "draft": [(0.01, 0.014)]}
    for process, intervals in kernels.items():
        results.add("profile", name="batch 1", process=process, rounds=2, tables={}, device_seconds=covered(intervals))
    assert "| batch 1 | plain decoding | 2 | 4 | 2 | 2 | 8.00 | 80% |" in write_report(tmp_path).read_text()


def test_a_profiles_traffic_leaves_out_the_profilers_own_wait_and_copies_within_the_device():
    calls = {"cudaStreamSynchronize": 2, "cudaDeviceSynchronize": 1, "Memcpy DtoD (Device -> Device)": 9}
    calls |= {"Memcpy HtoD (Pinned -> Device)": 3, "Memcpy HtoD (Pageable -> Device)": 1, "cudaGraphLaunch": 5}
    assert traffic_in([(name, count, 0, 0) for name, count in calls.items()]) == Traffic(2, 4, 0, 5)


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


def test_the_steps_fit_the_documented_four_commands_of_ten_minutes_and_thirty_in_all():
    documented = re.search(r"run four:(.*?)\n\n", (wheels.ROOT / "docs/gpu.md").read_text(), re.DOTALL)[1]
    commands = [names.split() for names in re.findall(r'STEPS="(.*?)"', documented)]
    assert (len(commands), sorted(step for steps in commands for step in steps)) == (4, sorted(STEPS))
    seconds = [sum(STEPS[step].seconds + 2 * GRACE for step in steps) for steps in commands]
    assert max(seconds) < 600
    assert sum(seconds) <= 1800
    assert sum(step.seconds for step in STEPS.values()) <= 28 * 60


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
    for kind in ("without drafts has one wait", "with a resident head has one wait", "with a separate drafter has two"):
        assert re.search(rf"^\| a round {kind}.* \| [1-9]\d* \| 0 \| 0 \|$", report, re.MULTILINE)
    for process in ("coordinator", "target worker", "draft worker"):
        assert f"{process}, host, Python functions" in report
