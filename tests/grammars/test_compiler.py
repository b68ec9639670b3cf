import asyncio

import pytest

from outrider.decoding import guide as guide_module
from outrider.errors import InvalidRequestError
from outrider.grammars import build
from outrider.grammars import compiler as compiler_module
from outrider.grammars.compiler import GrammarCompiler
from outrider.grammars.schema import GrammarError
from tests.grammars.test_schemas import VOCABULARY
from tests.support.local import local_engine, random_tokens


def regex(pattern):
    return {"type": "regex", "pattern": pattern}


async def test_slow_bad_and_crashing_grammars_leave_the_compiler_working(monkeypatch):
    monkeypatch.setattr(compiler_module, "_CACHE_ENTRIES", 3)
    compiler = GrammarCompiler(VOCABULARY, seconds=1)
    try:
        first, second = await asyncio.gather(*(compiler.compile(regex("a+"), "p") for _ in "12"))
        assert first == second
        [process] = compiler._idle

        with pytest.raises(InvalidRequestError, match=r"^p: Regex parsing error .* parenthesis"):
            await compiler.compile(regex("(a"), "p")
        with pytest.raises(InvalidRequestError, match="too large"):
            await compiler.compile(regex("a" * 2**20), "p")
        assert compiler._idle == [process]

        patterns = {f"p{i}": {"type": "string", "pattern": f"^[a-z]{{300}}{i}$"} for i in range(5000)}
        with pytest.raises(InvalidRequestError, match="did not compile within 1 s"):
            await compiler.compile({"type": "json_schema", "json_schema": {"properties": patterns}}, "p")
        assert process.returncode is not None

        await compiler.compile(regex("b"), "p")
        compiler._idle[0].kill()
        with pytest.raises(InvalidRequestError, match="crashed"):
            await compiler.compile(regex("c"), "p")
        assert (await compiler.compile(regex("c"), "p")).compiled
        assert len(compiler._cache) == 3
    finally:
        processes = list(compiler._idle)
        await compiler.close()
    assert [process.returncode for process in processes] == [-9]


def test_a_grammar_that_is_slow_at_every_token_is_refused(monkeypatch):
    monkeypatch.setattr(build, "_MASK_SECONDS", -1)
    with pytest.raises(GrammarError, match="too slow"):
        build.Builder(VOCABULARY).build(regex("a+"))


async def test_a_grammar_that_turns_slow_fails_alone(target, monkeypatch):
    monkeypatch.setattr(guide_module, "_MASK_SECONDS", -0.3)
    async with local_engine(target, target) as local:
        fields = [{"structured_outputs": {"regex": "a{50}"}, "speculation": {"draft_len": 2}}, {"max_tokens": 30}]
        slow, other = await asyncio.gather(
            *(local.complete(random_tokens(9), **f) for f in fields), return_exceptions=True
        )
        assert (slow.code, len(other.token_ids)) == ("grammar_too_slow", 30)
        await local.assert_idle(epoch=1)
