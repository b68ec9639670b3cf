"""The target's greedy answers to the prompts, in a file that grows as they come."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from outrider.errors import InvalidRequestError, OutriderError
from outrider.llm import LLM
from outrider.startup.model_setup import ModelSetup

log = logging.getLogger(__name__)

_FORMAT = 1
_BATCH = 256  # answers that an interruption can lose


class Example(NamedTuple):
    prompt: tuple[int, ...]
    answer: tuple[int, ...]

    @property
    def tokens(self) -> tuple[int, ...]:
        return self.prompt + self.answer


def answer_all(setup: ModelSetup, texts: Sequence[str], path: Path, max_tokens: int) -> list[Example]:
    """Answers that `path` already holds are not generated again."""
    config, prompts = setup.config, _tokenized(setup, texts, max_tokens)
    header = {"format": _FORMAT, "target": setup.target_digest(), "max_tokens": max_tokens}
    known = _read(path, header)
    if missing := [prompt for prompt in prompts if prompt not in known]:
        names = ("revision", "lora", "quantization", "device", "max_model_len")
        flags = {name: getattr(config, name) for name in names}
        with LLM(config.model, prefill_chunk=512, **flags) as llm, path.open("a") as file:
            bar = tqdm(desc="answering", initial=len(prompts) - len(missing), total=len(prompts), disable=None)
            for start in range(0, len(missing), _BATCH):
                batch = missing[start : start + _BATCH]
                for prompt, result in zip(
                    batch, llm.generate(batch, max_tokens=max_tokens, temperature=0), strict=True
                ):
                    known[prompt] = tuple(result.token_ids)
                    file.write(json.dumps(Example(prompt, known[prompt])._asdict()) + "\n")
                file.flush()
                bar.update(len(batch))
            bar.close()
    return [Example(prompt, known[prompt]) for prompt in prompts]


def _tokenized(setup: ModelSetup, texts: Sequence[str], max_tokens: int) -> list[tuple[int, ...]]:
    """Drops repeated prompts, which could otherwise end up in both the training set and the held-out set."""
    max_len = setup.worker("target").max_len
    model, prompts = setup.served(max_len, kernels=""), []
    for text in texts:
        try:
            prompts.append(tuple(model.tokenize(model.as_user_turn(text))))
        except InvalidRequestError as error:
            if error.code != "context_length_exceeded":
                raise
    fitting = [prompt for prompt in prompts if 0 < len(prompt) <= max_len - max_tokens]
    if skipped := len(texts) - len(fitting):
        log.warning("skipping %d prompts that are empty, or leave no room for --max-tokens in %d", skipped, max_len)
    return list(dict.fromkeys(fitting))


def _read(path: Path, header: dict[str, object]) -> dict[tuple[int, ...], tuple[int, ...]]:
    if not path.exists() or not path.stat().st_size:
        path.write_text(json.dumps(header) + "\n")
    *lines, partial_line = path.read_bytes().split(b"\n")
    try:
        first, *rows = map(json.loads, lines)
        known = {tuple(row["prompt"]): tuple(row["answer"]) for row in rows}
        changed = [key for key in header if first[key] != header[key]]
    except (ValueError, KeyError, TypeError):
        raise OutriderError(f"{path} is not a file of answers that `outrider train` wrote") from None
    if changed:
        raise OutriderError(f"{path} holds answers for another {changed[0]}: remove it, or give --answers")
    if partial_line:
        with path.open("r+b") as file:
            file.truncate(path.stat().st_size - len(partial_line))
    return known
