"""Run the real server and workers on a simulated H100, and report what a round costs the host."""

import argparse
import asyncio
import json
import logging
import math
import sys
import tempfile
from dataclasses import fields
from pathlib import Path
from typing import Any

from benchmarks.gpu_check.synthetic import Synthetic
from benchmarks.simulated import report
from benchmarks.simulated.harness import Case, Harness
from benchmarks.simulated.server import SIZES, engine_config, serving
from benchmarks.simulated.timings import host_scale
from outrider.config import EngineConfig
from outrider.errors import OutriderError

_DRAFTERS = ["none", "eagle", "model"]


async def _run(args: argparse.Namespace, folder: Path) -> None:
    synthetic, results = Synthetic(SIZES, folder), []
    configs = {name: engine_config(synthetic, name, max(args.batches), dict(args.set)) for name in args.drafters}
    scale = args.scale or host_scale(repeats=200)
    print(report.assumptions(scale, args.http), end="\n\n", flush=True)
    for drafter, config in configs.items():
        async with serving(config, scale, args.http, folder) as server:
            harness, lengths = Harness(server, synthetic), args.drafts if config.draft else [0]
            for case in [Case(drafter, batch, length) for batch in args.batches for length in lengths]:
                print(f"measuring {case}", file=sys.stderr)
                totals = await harness.measure(case, args.seconds)
                results.append(report.result(case, totals, scale))
                if args.json:  # after each case, so that an interrupted run leaves its figures
                    run = {"simulated": True, "scale": scale, "http": args.http, "cases": results}
                    args.json.write_text(json.dumps(run))
    print(report.tables(results))


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 up")
    return int(text)


def _amount(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")
    return float(text)


def _draft_len(text: str) -> int | None:
    return None if text == "adaptive" else _count(text)


def _flag(text: str) -> tuple[str, Any]:
    """The value is JSON, or else a string."""
    name, equals, value = text.partition("=")
    if not equals or (name := name.replace("-", "_")) not in {field.name for field in fields(EngineConfig)}:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE with the name of an engine's flag")
    try:
        return name, json.loads(value)
    except ValueError:
        return name, value


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.simulated", description=__doc__)
    parser.add_argument("--drafters", nargs="+", choices=_DRAFTERS, default=_DRAFTERS)
    parser.add_argument("--batches", nargs="+", type=_count, default=SIZES.batches)
    parser.add_argument("--drafts", nargs="+", type=_draft_len, default=[4, None], help="lengths, or 'adaptive'")
    parser.add_argument("--seconds", type=_amount, default=3, help="of steady decoding for each case, at least")
    parser.add_argument("--no-http", dest="http", action="store_false", help="read the streams in the server process")
    parser.add_argument("--scale", type=_amount, help="multiplies the stated times; by default, it is calibrated")
    parser.add_argument("--set", type=_flag, action="append", default=[], metavar="NAME=VALUE", help="an engine's flag")
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    args = parser.parse_args()
    logging.basicConfig(format="%(levelname)s %(message)s")
    try:
        with tempfile.TemporaryDirectory(prefix="outrider-simulated-") as folder:
            asyncio.run(_run(args, Path(folder)))
    except OutriderError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
