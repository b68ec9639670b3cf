"""Servers against each other on a noisy machine: they take turns, on the same prompts, and only ratios count."""

import argparse
import asyncio
import json
import statistics
from pathlib import Path

from outrider.bench.load import Run, run_load
from outrider.bench.prompts import read_prompts
from outrider.bench.report import summarize

FIGURES = ("decode_tok_s", "prefill_tok_s", "output_tok_s")


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", type=Path)
    parser.add_argument("servers", nargs="+", metavar="NAME=URL", help="ratios are the first's over each other's")
    parser.add_argument("--turns", type=int, default=12)
    parser.add_argument("--concurrency", type=int, default=1, help="each turn takes the next so many prompts, at once")
    parser.add_argument("--max-tokens", type=int, default=96)
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--save", type=Path, help="a folder for NAME.json, which `outrider bench --compare` reads")
    args = parser.parse_args()

    prompts, urls = read_prompts(args.prompts), dict(server.split("=", 1) for server in args.servers)
    fields = {"max_tokens": args.max_tokens, "temperature": args.temperature, "seed": 1}
    runs: dict[str, list[Run]] = {name: [] for name in urls}
    for turn in range(args.turns):
        chosen = [prompts[(turn * args.concurrency + i) % len(prompts)] for i in range(args.concurrency)]
        for name in reversed(urls) if turn % 2 else urls:
            runs[name].append(await run_load(urls[name], chosen, fields, args.concurrency, warm_up=not turn))

    turns = {name: [*map(summarize, each)] for name, each in runs.items()}
    totals = {
        name: summarize(Run(each[0].model, [s for run in each for s in run.samples], sum(run.seconds for run in each)))
        for name, each in runs.items()
    }
    first = next(iter(urls))
    for name, total in totals.items():
        print(name)
        for figure in FIGURES:
            ratios = [
                a[figure] / b[figure] for a, b in zip(turns[first], turns[name], strict=True) if a[figure] and b[figure]
            ]
            overall, median = totals[first][figure] / total[figure], statistics.median(ratios)
            against = f"  {first}: {overall:.2f}x in all, {median:.2f}x in the median turn"
            print(f"  {figure:14}{total[figure]:7.1f}{'' if name == first else against}")
        if args.save:
            args.save.mkdir(exist_ok=True)
            (args.save / f"{name}.json").write_text(json.dumps(total | {"label": name}))


if __name__ == "__main__":
    asyncio.run(main())
