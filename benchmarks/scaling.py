"""Time and memory of a fresh server on this host, at one and at ten times the usual prompt length and queue."""

import argparse
import asyncio
import random
from collections.abc import Sequence

import psutil

import outrider


def mebibytes(processes: Sequence[psutil.Process]) -> float:
    return sum(process.memory_info().rss for process in processes) / 2**20


def prompt(tokens: int) -> list[int]:
    return random.choices(range(10, 300), k=tokens)


async def long_prompt(client: outrider.AsyncClient, tokens: int) -> None:
    workers = [psutil.Process(worker["pid"]) for worker in (await client.status())["workers"]]
    before = mebibytes(workers)
    timings = (
        await client.generate(prompt(tokens), max_tokens=32, ignore_eos=True, speculation={"max_draft_len": 0})
    ).timings
    print(
        f"a prompt of {tokens}: {1000 * timings.prefill / tokens:.1f} ms a token of prefill, "
        f"{1000 * timings.decode / 31:.0f} ms a plain step, "
        f"{(mebibytes(workers) - before) * 1024 / tokens:.0f} KiB a token"
    )


async def long_queue(client: outrider.AsyncClient, server: psutil.Process, count: int) -> None:
    """The coordinator's cost of taking requests in, of a round while they wait, and of their leaving."""

    async def cpu_until(waiting: int, started: float) -> float:
        while (await client.status())["waiting"] != waiting:  # noqa: ASYNC110
            await asyncio.sleep(0.1)
        return 1000 * (sum(server.cpu_times()[:2]) - started) / count

    def submit() -> asyncio.Task[outrider.Completion]:
        return asyncio.create_task(client.generate(prompt(100), max_tokens=4000, ignore_eos=True))

    seat = client.stream(prompt(10), max_tokens=8000, ignore_eos=True, speculation={"max_draft_len": 0})
    await anext(seat)
    before, started = mebibytes([server]), sum(server.cpu_times()[:2])
    waiting: list[asyncio.Task[outrider.Completion]] = []
    while len(waiting) < count:
        waiting += [submit() for _ in range(min(500, count - len(waiting)))]
        arriving = await cpu_until(len(waiting), started)
    memory, started = mebibytes([server]) - before, sum(server.cpu_times()[:2])
    await asyncio.sleep(3)
    idle_share, started = (sum(server.cpu_times()[:2]) - started) / 3, sum(server.cpu_times()[:2])
    for task in waiting:
        task.cancel()
    leaving = await cpu_until(0, started)
    await seat.aclose()
    print(
        f"{count} waiting: {arriving:.2f} ms each to arrive, {leaving:.2f} ms to leave, "
        f"{memory * 1024 / count:.0f} KiB each, and {idle_share:.0%} of a core meanwhile"
    )


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pid", type=int, help="of `outrider serve ... --max-num-seqs 1 --max-waiting 20000`")
    parser.add_argument("--address", default="127.0.0.1:50051")
    parser.add_argument("--prompt-tokens", type=int, default=400)
    parser.add_argument("--waiting", type=int, default=1000)
    args = parser.parse_args()
    async with outrider.AsyncClient(args.address) as client:
        await client.generate(prompt(100), max_tokens=8)
        for times in (1, 10):
            await long_prompt(client, times * args.prompt_tokens)
        for times in (1, 10):
            await long_queue(client, psutil.Process(args.pid), times * args.waiting)


if __name__ == "__main__":
    asyncio.run(main())
