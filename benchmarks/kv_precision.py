"""How far an FP8 KV cache moves a model's next-token distributions, on the reference back end.

The model answers each prompt greedily with a cache of 16 bits. A copy with an FP8 cache follows the same tokens.
"""

import argparse
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from outrider.bench.prompts import read_prompts
from outrider.config import EngineConfig
from outrider.kernels.layout import Span
from outrider.kernels.reference import ReferenceKernels
from outrider.models.interface import Model
from outrider.pages import pages_for
from outrider.startup.model_setup import ModelSetup
from outrider.workers.assembly import load_model


def logprobs_along(models: Sequence[Model], prompt: list[int], pages: int, steps: int) -> Iterator[list[Tensor]]:
    """Each model's log probabilities at each token of the first one's answer."""
    tokens, start = prompt, 0
    for _ in range(steps):
        spans = [Span(range(pages), start, len(tokens))]
        logprobs = [
            model.forward(tokens, spans, [len(tokens) - 1]).logits[0].float().log_softmax(0) for model in models
        ]
        yield logprobs
        tokens, start = [int(logprobs[0].argmax())], start + len(tokens)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--limit", type=int, default=12, help="prompts")
    parser.add_argument("--max-tokens", type=int, default=64)
    args = parser.parse_args()

    setups = [ModelSetup.open(EngineConfig(model=args.model, kv_cache_dtype=dtype)) for dtype in ("auto", "fp8")]
    target = setups[0].target
    prompts: list[Any] = [
        target.tokenizer.apply_chat_template(prompt.messages, add_generation_prompt=True, return_dict=False)
        for prompt in read_prompts(args.prompts)[: args.limit]
    ]
    pages = pages_for(max(map(len, prompts)) + args.max_tokens)
    kernels = ReferenceKernels(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    models = [load_model(setup.worker("target"), kernels, pages) for setup in setups]

    divergences, agreements = [], 0
    for prompt in prompts:
        for exact, rounded in logprobs_along(models, prompt, pages, args.max_tokens):
            divergences.append(float((exact.exp() * (exact - rounded)).sum()))
            agreements += int(exact.argmax() == rounded.argmax())
            if int(exact.argmax()) in target.eos_token_ids:
                break
    found = torch.tensor(divergences)
    print(f"{len(found)} tokens after {len(prompts)} prompts of up to {max(map(len, prompts))} tokens")
    print(f"KL in nats: mean {found.mean():.4f}, median {found.median():.4f}, 99% {found.quantile(0.99):.4f}")
    print(f"the likeliest token is the same at {agreements / len(found):.1%}")


if __name__ == "__main__":
    main()
