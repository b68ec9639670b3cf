"""One Markdown report of all the results in a folder, whichever runs and machines they came from."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from benchmarks.gpu_check.results import Record, Results
from benchmarks.gpu_check.steps import STEPS
from benchmarks.gpu_check.traffic import Traffic

TOY_NOTICE = "This run is at toy sizes. It shows that the check works, and its figures say nothing about a GPU."

_PHASES = ("plan", "propose", "verify", "commit")
_OUTPUT_LINES = 400
_LEGEND = """\
The weights are random. "Synthetic acceptance" is the share of tokens that the drafter was built to guess right, which
says nothing of any real drafter. The figures cover the rounds in which the whole batch decodes, except for "with
prefill", which covers the requests from start to end. "Warm-up" is a short run before each case: if it is long, kernels
were compiled while requests waited. Waits, transfers and graphs are those of the commonest round without prefill.
"Device" is the time in which a kernel or a copy ran in a round of the torch profile, and "Busy" is its share of the
round as timed without a profiler. With overlap, a round's phases run beside the last round's, and need not add up."""


def write_report(folder: Path) -> Path:
    steps = {step: results for step in STEPS if (results := Results.of(step, folder)).path.exists()}
    parts = ["# GPU check", *_summary(steps), *_machines(steps), *_speeds(steps), *_checks(steps)]
    parts += [*_profiles(steps), *_outputs(steps)]
    partial = folder / "report.md.partial"  # so that a kill leaves the last whole one
    partial.write_text("\n\n".join(parts) + "\n", encoding="utf-8")
    return partial.replace(folder / "report.md")


def _summary(steps: Mapping[str, Results]) -> Iterator[str]:
    if toys := [step for step, results in steps.items() if any(start["toy"] for start in results.read("start"))]:
        yield f"**{TOY_NOTICE}** That holds for these steps: {', '.join(toys)}."
    rows = []
    for step, (title, _) in STEPS.items():
        outcome, seconds = "not run", ""
        if results := steps.get(step):
            ends = results.read("end")
            outcome = "**failed**" if results.failures else "passed" if ends else "**unfinished**"
            seconds = f"{ends[0]['seconds']:.0f}" if ends else ""
        rows.append([f"`{step}`", title, outcome, seconds])
    yield _table(["Step", "What", "Outcome", "Seconds"], rows)
    failures = [[step, f["subject"], f["claim"], f["found"]] for step, each in steps.items() for f in each.failures]
    if failures:
        yield "## Failures"
        yield _table(["Step", "Case", "Expected", "Found"], failures)


def _machines(steps: Mapping[str, Results]) -> Iterator[str]:
    machines: dict[tuple[tuple[str, str], ...], list[str]] = {}
    for step, results in steps.items():
        for start in results.read("start"):
            machines.setdefault(tuple(start["machine"].items()), []).append(step)
    yield "## Hardware and versions"
    for machine, names in machines.items():
        yield _table(["Steps", ", ".join(names)], machine)


def _speeds(steps: Mapping[str, Results]) -> Iterator[str]:
    yield "## The whole engine"
    yield _LEGEND
    for step, results in steps.items():
        if notes := dict.fromkeys(note["text"] for note in results.read("note")):
            yield f"### {STEPS[step].title}"
            yield "\n".join(f"- {note[0].upper()}{note[1:]}." for note in notes)
        if cases := results.read("case"):
            heading = ["Case", "Tokens/s", "Acceptance", "With prefill", "Tokens a draft", "Warm-up, s", "Peak GPU GiB"]
            yield _table(heading, map(_speed, cases))
            yield "The mean round, with times in milliseconds:"
            heading = ["Case", "Acceptance", "Rounds", "Requests", "Round", *(phase.title() for phase in _PHASES)]
            yield _table([*heading, "Coordinator CPU"], map(_round, cases))
            yield "The device in a round:"
            heading = ["Case", "Acceptance", "Waits", "Uploads", "Downloads", "Graphs", "Device, ms", "Busy"]
            profiles = results.read("profile")
            yield _table(heading, (_device(case, profiles) for case in cases))


def _speed(case: Record) -> list[str]:
    window = case["window"]
    return [
        case["name"],
        _ratio(window["tokens"], window["seconds"], 0),
        _acceptance(case),
        f"{case['overall']:.0f}",
        _ratio(window["drafts"] + window["accepted"], window["drafts"], 2),
        f"{case['warm_up']:.1f}",
        f"{case['peak_gpu_bytes'] / 2**30:.1f}",
    ]


def _round(case: Record) -> list[str]:
    window, rounds = case["window"], case["window"]["rounds"]
    times = [_ratio(1000 * window[name], rounds, 2) for name in ("seconds", *_PHASES, "coordinator_cpu")]
    requests = _ratio(window["tokens"] - window["accepted"], rounds, 1)  # the target adds one token for each
    return [case["name"], _acceptance(case), f"{rounds:.0f}", requests, *times]


def _device(case: Record, profiles: Sequence[Record]) -> list[str]:
    """The workers share the GPU, so their times add up."""
    counts = [str(sum(each[name] for each in case["traffic"].values())) for name in Traffic._fields]
    timed = [each for each in profiles if each["name"] == case["name"] and each["device_seconds"] and each["rounds"]]
    seconds, window = sum(each["device_seconds"] / each["rounds"] for each in timed), case["window"]
    busy = [f"{1000 * seconds:.2f}", f"{seconds * window['rounds'] / window['seconds']:.0%}"] if timed else ["-", "-"]
    return [case["name"], _acceptance(case), *counts, *busy]


def _acceptance(case: Record) -> str:
    return "plain decoding" if case["acceptance"] is None else f"synthetic acceptance {case['acceptance']:.0%}"


def _checks(steps: Mapping[str, Results]) -> Iterator[str]:
    outcomes: dict[str, Counter[bool | None]] = {}
    for results in steps.values():
        for check in results.read("check"):
            outcomes.setdefault(check["claim"], Counter())[check["holds"]] += 1
    yield "## Checks"
    rows = [[claim, counts[True], counts[False], counts[None]] for claim, counts in outcomes.items()]
    yield _table(["Claim", "Held", "Failed", "Not checkable on this machine"], rows)


def _profiles(steps: Mapping[str, Results]) -> Iterator[str]:
    yield "## Profiles"
    yield "Calls and milliseconds are for one round. The profilers slow the host, so compare times within a table."
    for step, results in steps.items():
        for profile in sorted(results.read("profile"), key=lambda profile: (profile["name"], profile["process"])):
            rounds, label = profile["rounds"], "" if step == "plain" else " (synthetic acceptance)"
            for title, rows in profile["tables"].items():
                yield f"### {STEPS[step].title}, {profile['name']}{label}: {profile['process']}, {title}"
                cells = [
                    [f"`{name[:100]}`", _ratio(calls, rounds, 1), *(_ratio(1000 * each, rounds, 3) for each in seconds)]
                    for name, calls, *seconds in rows
                ]
                yield _table(["Name", "Calls", "Own", "With callees"], cells) if rows else "Nothing was recorded."


def _outputs(steps: Mapping[str, Results]) -> Iterator[str]:
    yield "## Output"
    for step, results in steps.items():
        lines = [record["text"] for record in results.read("output")]
        if (extra := len(lines) - _OUTPUT_LINES) > 0:
            lines[_OUTPUT_LINES // 2 : -_OUTPUT_LINES // 2] = [f"[{extra} more lines are in {results.path.name}]"]
        yield f"### {STEPS[step].title}"
        yield "\n".join(["````", *lines, "````"])


def _ratio(amount: float, per: float, digits: int) -> str:
    return f"{amount / per:.{digits}f}" if per else "-"


def _table(heading: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    def line(cells: Sequence[object]) -> str:
        return "| " + " | ".join(str(cell).replace("|", "\\|").replace("\n", " ") for cell in cells) + " |"

    return "\n".join([line(heading), "|" + "---|" * len(heading), *map(line, rows)])
