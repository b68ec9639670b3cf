"""`truncate_prompt_tokens`, `include_stop_str_in_output` and `skip_special_tokens`."""

import random

import pytest

from outrider.api.constraints import AnswerSpec
from outrider.api.schema.options import RequestOptions
from outrider.api.schema.prompts import Chat, RawPrompt
from outrider.cluster.requests.output_text import OutputText
from outrider.cluster.requests.request import Request
from outrider.config import EngineConfig
from outrider.errors import InvalidRequestError
from outrider.startup.model_setup import ModelSetup
from outrider.text.vocabulary import Vocabulary
from outrider.wire.worker_pb2 import PHASE_OPENING, Grammar, Reasoning, SequenceSettings
from tests.support import tiny
from tests.support.local import local_engine, script
from tests.support.prompts import user

VOCABULARY = Vocabulary.of(tiny.tokenizer(), tiny.VOCAB, [tiny.EOS])
THINKS = Reasoning(first_phase=PHASE_OPENING, start=b"<think>", end=b"</think>")


def test_a_prompt_is_cut_to_its_last_tokens(target):
    model = ModelSetup.open(EngineConfig(model=target)).served(100, "")

    def prompt(source, keep, default=None, **fields):
        options = RequestOptions.parse({"truncate_prompt_tokens": keep} | fields)
        return list(model.requests([source], options, AnswerSpec(), default)[0].prompt)

    long = "the rider <|start|> rides " * 2000
    for source in (RawPrompt(prompt=long), RawPrompt(prompt=[*range(300)]), Chat.parse({"messages": [user(long)]})):
        whole = model.tokenize(source)
        assert prompt(source, 7) == whole[-7:]
        assert prompt(source, -1, max_tokens=30) == whole[-70:]
        assert prompt(source, -1, default=16) == whole[-84:]
        assert prompt(source, -1) == whole[-99:]
    assert prompt(RawPrompt(prompt=[5, 6]), 7) == [5, 6]
    for text, keep, words in ((long, 0, "at least 1"), (long, 101, "context length"), (long * 30, 7, "characters")):
        with pytest.raises(InvalidRequestError, match=words):
            prompt(RawPrompt(prompt=text), keep)


def written(tokens, settings=None, **fields):
    request = Request(prompt=(9,), max_tokens=100, settings=settings or SequenceSettings(), **fields)
    output = OutputText(request, VOCABULARY)
    texts = [output.add(token, may_stop=True) for token in tokens if not output.stop] + [output.flush()]
    return "".join(text.reasoning for text in texts), "".join(text.content for text in texts)


def test_a_stop_string_can_be_kept():
    tokens = tiny.tokenizer().encode("the rider rides ahead")
    assert written(tokens, stop=("r ri",), include_stop=True) == ("", "the rider ri")
    assert written(tokens, stop=("ahead!",), include_stop=True) == ("", "the rider rides ahead")


def test_control_tokens_are_written_where_they_came():
    fragments = ["<|start|>", "<|start|>", "<", "</", "th", "a", "é"]
    for seed in range(200):
        thought, answer = ("".join(random.Random(seed + i).choices(fragments, k=seed % 7)) for i in (0, 999))
        fields = {"settings": SequenceSettings(reasoning=THINKS), "skip_special_tokens": False}
        tokens = tiny.tokenizer().encode(f"<think>{thought}</think>{answer}")
        assert written(tokens, split_reasoning=True, **fields) == (thought, answer)
        assert written(tokens, **fields) == ("", f"<think>{thought}</think>{answer}")
        assert written(tiny.tokenizer().encode(answer), split_reasoning=True, **fields) == ("", answer)


def test_control_tokens_upset_neither_a_marker_nor_a_grammars_answer():
    tokens = tiny.tokenizer().encode("<|start|><think>a</th<|start|>ink>{}")
    settings = SequenceSettings(reasoning=THINKS, grammar=Grammar(key="any"))
    assert written(tokens, settings, split_reasoning=True, skip_special_tokens=False) == ("a<|start|>", "{}")


async def test_the_ending_token_is_not_written(target):
    async with local_engine(target) as local:
        script(local, 2, tiny.tokenizer().encode("a<|start|>b"))
        assert (await local.complete([5, 6], skip_special_tokens=False)).text == "a<|start|>b"
        assert (await local.complete([5, 6])).text == "ab"
