"""What an agent feels of an OpenAI-compatible server: a second turn behind a long prefix, and a stream beside one."""

import argparse
import asyncio
import itertools
import random
import time
from collections.abc import AsyncIterator

from openai import AsyncOpenAI
from openai.types.chat import ChatCompletionMessageParam

Messages = list[ChatCompletionMessageParam]
WORDS = ("river", "horse", "north", "camp", "seven", "road", "stone", "morning", "water", "hill", "before", "the")


def notes(words: int) -> str:
    """Never seen before, so never cached. About a token for each word."""
    return " ".join(random.choices(WORDS, k=words))


async def stream(client: AsyncOpenAI, messages: Messages, max_tokens: int) -> AsyncIterator[tuple[float, str]]:
    """Each piece of the answer, with the seconds since it was asked for."""
    model, started = (await client.models.list()).data[0].id, time.perf_counter()
    async with await client.chat.completions.create(
        model=model,
        messages=messages,
        max_tokens=max_tokens,
        temperature=0,
        stream=True,
        extra_body={"ignore_eos": True},
    ) as chunks:
        async for chunk in chunks:
            if chunk.choices and chunk.choices[0].delta.content:
                yield time.perf_counter() - started, chunk.choices[0].delta.content


async def two_turns(client: AsyncOpenAI, words: int) -> list[float]:
    messages: Messages = [{"role": "system", "content": notes(words)}]
    firsts = []
    for question in ("Which word comes up most often in your notes?", "And which one comes up least often?"):
        messages.append({"role": "user", "content": question})
        times, pieces = zip(*[each async for each in stream(client, messages, 16)], strict=True)
        messages.append({"role": "assistant", "content": "".join(pieces)})
        firsts.append(times[0])
    return firsts


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("--words", type=int, default=2000, help="in the long prompt")
    args = parser.parse_args()
    client = AsyncOpenAI(base_url=f"{args.url}/v1", api_key="none")

    first, second = await two_turns(client, args.words)
    print(f"first token: {first:.2f} s in the first turn, {second:.2f} s in the second")

    async def long_prefill() -> None:
        async for _ in stream(client, [{"role": "user", "content": notes(args.words)}], 1):
            pass

    times: list[float] = []
    other = None
    async for at, _ in stream(client, [{"role": "user", "content": "Tell me a long story."}], 1000):
        times.append(at)
        if other and other.done():
            break
        other = other or asyncio.create_task(long_prefill())
    print(f"longest stall beside a long prefill: {max(b - a for a, b in itertools.pairwise(times)):.2f} s")


if __name__ == "__main__":
    asyncio.run(main())
