"""Sending prompts to a server and timing its streams."""

import asyncio
import json
import re
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import httpx

from outrider.bench.prompts import Prompt
from outrider.errors import OutriderError, first_line


@dataclass(frozen=True)
class Sample:
    category: str
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    first_token_seconds: float
    decode_seconds: float
    speculation: Mapping[str, Any]  # empty from a server that reports none


@dataclass(frozen=True)
class Run:
    model: str
    samples: Sequence[Sample]
    seconds: float
    phase_seconds: Mapping[str, float] = field(default_factory=dict)  # of the server's rounds, if it is Outrider


def api_base(url: str) -> str:
    """The base URL of the API. `url` may be given with or without its scheme and /v1."""
    return (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1") + "/v1/"


async def run_load(
    url: str,
    prompts: Sequence[Prompt],
    fields: Mapping[str, Any],
    concurrency: int,
    api_key: str | None = None,
    on_sample: Callable[[], object] = lambda: None,
    warm_up: bool = True,
) -> Run:
    """Each of `concurrency` clients sends its next prompt when its last answer ends."""
    headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
    clients = asyncio.Semaphore(concurrency)

    async def timed(prompt: Prompt) -> Sample:
        async with clients:
            sample = await _ask(http, prompt, fields)
        on_sample()
        return sample

    try:
        limits = httpx.Limits(max_connections=None)
        async with httpx.AsyncClient(
            base_url=api_base(url), headers=headers, timeout=600, limits=limits, trust_env=False
        ) as http:
            if not fields.get("model"):
                fields = {**fields, "model": (await _checked(await http.get("models"))).json()["data"][0]["id"]}
            if warm_up:  # a first request is slower
                await _ask(http, Prompt("Say hello."), {**fields, "max_tokens": 8})
            before, started = await _phase_seconds(http), time.perf_counter()
            samples = await asyncio.gather(*map(timed, prompts))
            seconds, after = time.perf_counter() - started, await _phase_seconds(http)
            return Run(
                fields["model"], samples, seconds, {phase: after[phase] - before.get(phase, 0) for phase in after}
            )
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise OutriderError(f"cannot reach {url}: {first_line(error)}") from error
    except (ValueError, LookupError, TypeError) as error:
        raise OutriderError(f"{url} does not answer as OpenAI's API does: {error!r}") from error


async def _phase_seconds(http: httpx.AsyncClient) -> dict[str, float]:
    try:
        text = (await http.get(http.base_url.join("../metrics"), timeout=10)).text
    except httpx.HTTPError:
        return {}
    found = re.findall(r'^outrider:round_phase_seconds_sum{.*phase="(\w+)"} (\S+)$', text, re.MULTILINE)
    return {phase: float(seconds) for phase, seconds in found}


async def _checked(response: httpx.Response) -> httpx.Response:
    if response.is_error:
        await response.aread()
        raise OutriderError(f"{response.url} answered {response.status_code}: {' '.join(response.text.split())[:300]}")
    return response


async def _ask(http: httpx.AsyncClient, prompt: Prompt, fields: Mapping[str, Any]) -> Sample:
    body = {**fields, **prompt.request, "messages": prompt.messages}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    started, first, usage, speculation = time.perf_counter(), None, None, None
    async with http.stream("POST", "chat/completions", json=body) as response:
        async for line in (await _checked(response)).aiter_lines():
            if not line.startswith("data:") or line[5:].strip() == "[DONE]":
                continue
            chunk = json.loads(line[5:])
            if "error" in chunk:
                raise OutriderError(f"the server failed in mid-stream: {chunk['error']}")
            usage, speculation = chunk.get("usage") or usage, chunk.get("speculation") or speculation
            deltas = [choice["delta"] for choice in chunk["choices"]]
            if first is None and any(value for delta in deltas for key, value in delta.items() if key != "role"):
                first = time.perf_counter()
    ended = time.perf_counter()
    if usage is None:
        raise OutriderError("the server's stream has no usage, so its tokens cannot be counted")
    return Sample(
        category=prompt.category,
        prompt_tokens=usage["prompt_tokens"],
        cached_tokens=(usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0,
        output_tokens=usage["completion_tokens"],
        first_token_seconds=(first or ended) - started,
        decode_seconds=ended - (first or ended),
        speculation=speculation or {},
    )
