"""The figures of each case, and the tables that show them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from benchmarks.gpu_check.synthetic import ACCEPTANCE
from benchmarks.simulated.device import NO_PHASE
from benchmarks.simulated.harness import Case
from benchmarks.simulated.timings import DRAFT_MODEL, HEAD, HOST_COSTS, REFERENCE_PROBE_SECONDS, TARGET

Row = dict[str, float]
Result = dict[str, Any]

_COUNTS = ("waits", "uploads", "downloads", "replays", "kernels", "torch")
_DISTORTING = 0.03  # of a round


def result(case: Case, totals: Mapping[tuple[str, ...], float], scale: float) -> Result:
    """`totals` are those of one round."""
    seconds, busy, tokens, cpu = (totals["server", name] for name in ("seconds", "busy", "tokens", "cpu"))
    overrun = sum(value for key, value in totals.items() if key[-1] == "overrun")
    ours = cpu + sum(value for key, value in totals.items() if key[0] == "process" or key[-1] == "emulation")
    pace = {
        "rounds": totals["server", "rounds"],
        "round ms": 1e3 * seconds,
        "device ms": 1e3 * busy,
        "busy %": 100 * busy / seconds,
        "overrun ms": 1e3 * overrun,
        "busy % at most": 100 * busy / max(busy, seconds - overrun),
        "tokens a request": tokens / case.batch,
        "tokens/s": tokens / seconds,
        "reference tokens/s": scale * tokens / seconds,
        "other load": max(0, totals["server", "machine cpu"] - ours) / seconds,
    }
    host = {f"{role} process": 1e3 * totals.get(("process", role), 0) for role in ("target", "draft")}
    host |= {"server process": 1e3 * cpu, "server µs a token": 1e6 * cpu / tokens}
    host |= {key[1]: 1e3 * value for key, value in totals.items() if key[0] == "coordinator"}
    names = dict.fromkeys(key[1] for key, value in totals.items() if key[0] == "phase" and value)
    phases = {name: _phase(totals, name) for name in names if name != NO_PHASE or any(_phase(totals, name).values())}
    return {"simulated": True, "name": str(case), **case._asdict(), "pace": pace, "host": host, "phases": phases}


def _phase(totals: Mapping[tuple[str, ...], float], phase: str) -> Row:
    def total(name: str) -> float:
        return totals.get(("phase", phase, name), 0)

    row = {name: total(name) for name in _COUNTS}
    row["host ms"] = 0 if phase == NO_PHASE else 1e3 * (total("cpu") - total("emulation"))
    return row | {"device ms": 1e3 * total("device"), "emulation ms": 1e3 * total("emulation")}


def assumptions(scale: float, http: bool) -> str:
    costs = ", ".join(f"{kind} {1e6 * seconds:g}" for kind, seconds in HOST_COSTS.items())
    return "\n".join(
        [
            f"Every figure is simulated, with a synthetic acceptance of {ACCEPTANCE:.0%}. No GPU is used.",
            *(f"- {time}." for time in (TARGET, DRAFT_MODEL, HEAD)),
            f"- The host is charged these microseconds for each: {costs}.",
            f"- All of those are multiplied by {scale:.2f}, for this host's speed. The reference host, at 1, runs the "
            f"probe in {1e3 * REFERENCE_PROBE_SECONDS:g} ms.",
            f"- The clients stream {'over HTTP from another process' if http else 'from the engine, without HTTP'}.",
        ]
    )


def tables(results: Sequence[Result]) -> str:
    def is_distorted(each: Result) -> bool:
        return bool(each["pace"]["overrun ms"] > _DISTORTING * each["pace"]["round ms"])

    return "\n\n".join(
        [
            "## The pace of a round (simulated)",
            _table((each["name"] + (" *" if is_distorted(each) else ""), each["pace"]) for each in results),
            f"Overrun is the delay from emulation that the device's time did not hide, and from waking late. A * marks "
            f'over {_DISTORTING:.0%} of a round, and the true share is then between "busy %" and "busy % at most", '
            'which leaves it out. "reference tokens/s" undoes the scale. "other load" is the cores that the '
            "clients and other programs took. Where that leaves too few, only CPU times and counts can be trusted.",
            "## Host milliseconds a round (simulated)",
            _table((each["name"], each["host"]) for each in results),
            "A process's figure is its CPU time, with gRPC and the charges, and without emulation. The coordinator's "
            "phases, on the right, are elapsed time.",
            "## The workers' phases in a round (simulated)",
            _table((f"{each['name']}: {phase}", row) for each in results for phase, row in each["phases"].items()),
            '"torch" counts eager operations other than views and allocations, in a few rounds of its own.',
        ]
    )


def _table(named_rows: Iterable[tuple[str, Row]]) -> str:
    rows = dict(named_rows)
    columns = list(dict.fromkeys(column for row in rows.values() for column in row))
    lines = [["simulated", *columns]]
    lines += [[name, *(_number(row.get(column, 0)) for column in columns)] for name, row in rows.items()]
    first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    lines.insert(1, ["-" * width for width in (first, *widths)])
    return "\n".join(f"| {' | '.join([name.ljust(first), *map(str.rjust, cells, widths)])} |" for name, *cells in lines)


def _number(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{round(value, 2 if value < 10 else 1):g}"
