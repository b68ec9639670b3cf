import asyncio
import signal

import pytest

from outrider.decoding import guide as guide_module
from outrider.errors import InvalidRequestError, RequestError, UnavailableError
from outrider.grammars import build
from outrider.grammars import compiler as compiler_module
from outrider.grammars.compiler import GrammarCompiler
from outrider.grammars.source import GrammarError, GrammarSource, SchemaRule
from tests.support.grammars import BYTES
from tests.support.local import local_engine, random_tokens


def regex(pattern):
    return GrammarSource(structure={"type": "regex", "pattern": pattern}).encode("p")


@pytest.fixture
async def compiler():
    compiler = GrammarCompiler(BYTES, seconds=1)
    yield compiler
    processes = list(compiler._idle)
    await compiler.close()
    assert all(process.returncode == -signal.SIGKILL for process in processes)


async def test_slow_and_bad_grammars_leave_the_compiler_working(compiler, monkeypatch):
    monkeypatch.setattr(compiler_module, "_CACHE_ENTRIES", 3)
    first, second = await asyncio.gather(*(compiler.compile(regex("a+"), "p") for _ in "12"))
    assert first == second
    [process] = compiler._idle

    with pytest.raises(InvalidRequestError, match=r"^p: Regex parsing error .* parenthesis"):
        await compiler.compile(regex("(a"), "p")
    with pytest.raises(InvalidRequestError, match="too large"):
        regex("a" * 2**20)
    assert compiler._idle == [process]

    backtracking = SchemaRule({"enum": ["a" * 99], "pattern": "(a+)+b"})
    with pytest.raises(InvalidRequestError, match="did not compile within 1 s"):
        await compiler.compile(GrammarSource("start: value", {"value": backtracking}).encode(""), "")
    assert process.returncode is not None

    assert await compiler.compile(regex("b"), "p")
    assert len(compiler._cache) == 3


@pytest.fixture
def scripted(monkeypatch):
    """Each process that is started takes the next of these fates. It is the real one, but for its builder."""
    fates, start = [], asyncio.create_subprocess_exec
    program = """
import os, signal, sys, types
from outrider.grammars.source import CompiledGrammar, Grammar
class GrammarBuilder:
    def __init__(self, vocabulary): pass
    def prepare(self, source): pass
    def build(self, source):
        if sys.argv[1] == "bug": raise KeyError("a user's text")
        if sys.argv[1] != "fine": os.kill(os.getpid(), getattr(signal, sys.argv[1]))
        return CompiledGrammar(Grammar())
sys.modules["outrider.grammars.build"] = types.SimpleNamespace(GrammarBuilder=GrammarBuilder)
from outrider.grammars.process import main
main(10)
"""
    monkeypatch.setattr(
        asyncio, "create_subprocess_exec", lambda python, *_, **rest: start(python, "-c", program, fates.pop(0), **rest)
    )
    monkeypatch.setattr(compiler_module, "_POLL", 0.1)
    return fates


@pytest.mark.parametrize("fate", ["SIGSTOP", "SIGKILL", "SIGSEGV"])
async def test_a_lost_process_is_replaced_and_the_grammar_tried_again(compiler, scripted, fate):
    scripted += [fate, "fine"]
    assert await compiler.compile(regex("yes|no"), "p")
    assert not scripted


@pytest.mark.parametrize(
    ("fates", "kind", "words"),
    [
        (["SIGKILL", "SIGSTOP"], UnavailableError, "stopped running"),
        (["SIGSEGV", "SIGKILL"], UnavailableError, "killed by signal 9"),
        (["bug"], RequestError, "KeyError in build"),
    ],
)
async def test_our_own_failure_is_neither_blamed_on_the_grammar_nor_remembered(
    compiler, scripted, caplog, fates, kind, words
):
    scripted += [*fates, "fine"]
    with pytest.raises(kind, match=words) as failure:
        await compiler.compile(regex("yes|no"), "p")
    assert type(failure.value) is kind
    assert "a user's text" not in caplog.text
    assert await compiler.compile(regex("yes|no"), "p")


async def test_a_grammar_that_crashes_two_processes_is_to_blame(compiler, scripted):
    scripted += ["SIGSEGV", "SIGABRT"]
    for _ in range(2):
        with pytest.raises(InvalidRequestError, match="crashed its compiler"):
            await compiler.compile(regex("a"), "p")


def test_a_grammar_that_is_slow_at_every_token_is_refused(monkeypatch):
    monkeypatch.setattr(build, "_MASK_SECONDS", -1)
    with pytest.raises(GrammarError, match="too slow"):
        build.GrammarBuilder(BYTES).build(GrammarSource.decode(regex("a+")))


async def test_a_grammar_that_turns_slow_fails_alone(target, monkeypatch):
    monkeypatch.setattr(guide_module, "_MASK_SECONDS", -0.3)
    async with local_engine(target, target) as local:
        fields = [{"structured_outputs": {"regex": "a{50}"}, "speculation": {"draft_len": 2}}, {"max_tokens": 30}]
        slow, other = await asyncio.gather(
            *(local.complete(random_tokens(9), **f) for f in fields), return_exceptions=True
        )
        assert (slow.code, len(other.token_ids)) == ("grammar_too_slow", 30)
        await local.assert_idle(epoch=1)
