"""How faithful the grammars of real JSON schemas are, and how soon they give their first mask."""

import argparse
import asyncio
import json
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import jsonschema
import numpy as np
from referencing import Registry
from transformers import AutoTokenizer

from benchmarks.tools import many_tools
from outrider.api.chat.formats.grammar import tool_grammar
from outrider.api.chat.formats.hermes import HERMES
from outrider.api.schema.prompts import Function
from outrider.decoding.matchers import Matchers
from outrider.errors import InvalidRequestError
from outrider.grammars.compiler import GrammarCompiler
from outrider.grammars.matching import Matcher
from outrider.grammars.source import GrammarSource, SchemaRule
from outrider.text.vocabulary import Vocabulary


class Grammars:
    """The server's path: a compiler's process, and then a worker's matcher."""

    def __init__(self, model: str) -> None:
        self._tokenizer = AutoTokenizer.from_pretrained(model)
        vocabulary = Vocabulary.of(self._tokenizer, len(self._tokenizer), [self._tokenizer.eos_token_id])
        self.compiler, self._matchers = GrammarCompiler(vocabulary), Matchers(vocabulary)
        self._words = np.zeros((1, (len(vocabulary) + 31) // 32), np.int32)

    async def start(self, source: Callable[[], GrammarSource]) -> tuple[Matcher, float]:
        """A matcher, and the seconds to its first mask."""
        started = time.perf_counter()
        matcher = self._matchers.start((await self.compiler.compile(source().encode("schema"), "schema")).grammar)
        matcher.fill_next_token_bitmask(self._words)
        return matcher, time.perf_counter() - started

    def allows(self, matcher: Matcher, value: Any) -> bool:
        """Token by token, as the model's own tokenizer cuts the text."""
        tokens = self._tokenizer.encode(json.dumps(value, ensure_ascii=False), add_special_tokens=False)
        return all(map(matcher.fork().accept_token, [*tokens, self._tokenizer.eos_token_id]))


def has_unlisted_keys(schema: Any, value: Any) -> bool:
    """Whether some object has a key that the schemas which list its properties do not expressly allow."""
    base = jsonschema.validators.validator_for(schema)
    objects: dict[int, dict[str, Any]] = {}
    allowed: dict[int, set[str]] = {}

    def properties(validator: Any, listed: Any, instance: Any, own: Any) -> Iterator[Any]:
        if isinstance(instance, dict) and listed:
            is_open = own.get("additionalProperties", False) is not False or "patternProperties" in own
            objects[id(instance)] = instance
            allowed.setdefault(id(instance), set()).update(instance if is_open else listed, own.get("required", ()))
        yield from base.VALIDATORS["properties"](validator, listed, instance, own)

    plain = {key: part for key, part in schema.items() if key != "$schema"}  # or a `$ref` would undo the extension
    recording = jsonschema.validators.extend(base, {"properties": properties})  # type: ignore[no-untyped-call]
    list(recording(plain, registry=Registry()).iter_errors(value))
    return any(instance.keys() - allowed[identity] for identity, instance in objects.items())


async def measure(grammars: Grammars, rows: list[dict[str, Any]], strict: bool) -> None:
    counts: Counter[str] = Counter()
    seconds = []
    for row in rows:
        schemas = {"value": SchemaRule(row["schema"], strict=strict, any_order=True)}
        try:
            matcher, taken = await grammars.start(partial(GrammarSource, "start: value", schemas))
        except InvalidRequestError:
            continue
        seconds.append(taken)
        for test in row["tests"]:
            is_allowed = grammars.allows(matcher, test["data"])
            if not test["valid"]:
                counts.update(invalid=1, allowed=is_allowed)
            elif not is_allowed and has_unlisted_keys(row["schema"], test["data"]):
                counts.update(unlisted=1)
            else:
                counts.update(valid=1, forbidden=not is_allowed)
    print(f"{'strict' if strict else 'not strict'}: {len(seconds)} of {len(rows)} schemas are served")
    print(f"  forbidden: {counts['forbidden']} of {counts['valid']} valid values", end="")
    print(f", apart from {counts['unlisted']} with keys that their schema does not expressly allow")
    print(f"  allowed: {counts['allowed']} of {counts['invalid']} invalid values")
    print(f"  first mask: {statistics.median(seconds) * 1000:.0f} ms at the median, {max(seconds) * 1000:.0f} at most")


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("schemas", type=Path, help="JSON lines with `schema`, and `tests` that have `data` and `valid`")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM3-3B", help="for its vocabulary")
    args = parser.parse_args()
    rows = [json.loads(line) for line in args.schemas.read_bytes().splitlines() if line.strip()]
    grammars = Grammars(args.model)
    try:
        _, seconds = await grammars.start(lambda: GrammarSource('start: "a"'))
        print(f"starting a compiler's process, once for a server: {seconds:.1f} s")
        for strict in (False, True):
            await measure(grammars, rows, strict)
        functions = [Function.model_validate(tool["function"]) for tool in many_tools(256)]
        _, seconds = await grammars.start(lambda: tool_grammar(HERMES, functions, "mixed", parallel=True))
        print(f"256 tools: {seconds * 1000:.0f} ms to the first mask")
    finally:
        await grammars.compiler.close()


if __name__ == "__main__":
    asyncio.run(main())
