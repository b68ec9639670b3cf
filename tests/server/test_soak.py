import asyncio
import contextlib
import random
import statistics

import psutil
import pytest

import outrider
from tests.support.local import outcome
from tests.support.requests import random_request
from tests.support.server import Server, wait_until

REQUESTS, KILLS, CLIENTS, KINDS = 2000, 20, 12, 150
HOMES = {
    "model": ["--draft-replicas", 2, "--draft-ahead"],
    "separate head": ["--draft-replicas", 2],
    "resident head": ["--draft-device", "shared"],
}


async def answer(client, prompt, fields):
    source = {"messages": prompt} if isinstance(prompt[0], dict) else {"prompt": prompt}
    try:
        return outcome(await client.generate(**source, **{"temperature": 0} | fields))
    except outrider.InvalidRequestError as error:
        return str(error)


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("drafter", HOMES)
async def test_kills_and_cancellations_lose_no_request_and_leak_nothing(drafter, request):
    rng = random.Random(0)
    kinds = [random_request(rng) for _ in range(KINDS)]
    if drafter == "model":
        target, draft = request.getfixturevalue("roomy")
    else:
        target, draft = request.getfixturevalue("pupil"), request.getfixturevalue("trained")["eagle3"][0]
    flags = ["--data-parallel-size", 2, "--draft-len-schedule", "4:3,16:1", *HOMES[drafter]]
    with Server(target, "--draft", draft, *flags, "--kv-cache-tokens", 1024, "--max-num-seqs", 8) as server:
        server.wait_ready()
        async with outrider.AsyncClient(server.grpc, timeout=300) as client:
            await client.set_speculation(False)
            expected = [await answer(client, *kind) for kind in kinds]
            await client.set_speculation(True)
            ends = {"answered": 0, "cancelled": 0}

            async def ask(room):
                async with room:
                    kind, patience = rng.randrange(KINDS), rng.uniform(0, 0.2) if rng.random() < 0.15 else None
                    try:
                        assert await asyncio.wait_for(answer(client, *kinds[kind]), patience) == expected[kind]
                        ends["answered"] += 1
                    except TimeoutError:
                        assert patience is not None
                        ends["cancelled"] += 1

            async def kill():
                await asyncio.sleep(rng.uniform(0.1, 1))
                with contextlib.suppress(psutil.NoSuchProcess):
                    psutil.Process(rng.choice((await client.status())["workers"])["pid"]).kill()

            memory = []
            for wave in range(1, KILLS + 1):
                room = asyncio.Semaphore(CLIENTS)
                await asyncio.gather(kill(), *(ask(room) for _ in range(REQUESTS // KILLS)))
                wait_until(lambda: sum(worker["restarts"] for worker in server.status()["workers"]) == wave)  # noqa: B023
                await asyncio.sleep(0.1)  # for the last cancellations to be sent
                server.wait_idle()  # which finds any page that is still held
                memory.append([process.memory_full_info().uss / 2**20 for process in server.family()])

    coordinator, everything = [sample[0] for sample in memory], [*map(sum, memory)]
    print(ends, "MiB by wave:", [*map(round, coordinator)], "and with the workers and Ray:", [*map(round, everything)])
    assert ends["cancelled"] > 100
    assert sum(ends.values()) == REQUESTS
    assert statistics.median(coordinator[-5:]) < statistics.median(coordinator[5:10]) + 10
    assert statistics.median(everything[-5:]) < 1.05 * statistics.median(everything[5:10])
