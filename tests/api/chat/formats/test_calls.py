"""The templates, the grammars and the parser agree."""

import json
import random

import jsonschema
import pytest

from outrider.api.chat.formats.grammar import tool_grammar
from outrider.api.chat.formats.granite import GRANITE
from outrider.api.chat.formats.harmony import HARMONY
from outrider.api.chat.formats.hermes import HERMES
from outrider.api.chat.formats.llama3 import LLAMA3
from outrider.api.chat.formats.qwen_xml import QWEN_XML
from outrider.api.chat.formats.registry import TOOL_FORMATS
from outrider.api.constraints import AnswerSpec, answer_spec
from outrider.api.schema.options import RequestOptions
from outrider.api.schema.prompts import Chat, Function
from outrider.cluster.requests.output_text import OutputText
from outrider.config import EngineConfig
from outrider.decoding.guide import Guide
from outrider.grammars.source import SchemaRule
from outrider.startup.model_setup import ModelSetup
from tests.support.grammars import Grammars, byte_grammars
from tests.support.prompts import tool, user
from tests.support.template_models import WITH_CALLS, model_of, rendered_turn

TEXTS = ["", "a", " padded\n", "1", "true", "None", "[x]", "{", '{"a": 1}', 'é "骑" \\n\\', "a\n\nb", "<b>,}:</p", "🐎"]
VALUES = {
    "text": ({"type": "string"}, TEXTS),
    "og:title": ({"type": "string"}, TEXTS),
    "count": ({"type": "integer"}, [0, -12, 1234567]),
    "ratio": ({"type": "number"}, [0.5, 3]),
    "flag": ({"type": "boolean"}, [True, False]),
    "maybe": ({"anyOf": [{"type": "string"}, {"type": "null"}]}, [None, "1", "nul", "nulls", "a long text"]),
    "free": ({}, [1.5, None, True, "12 a", "[x]", "{", [1], {"a": None}]),
    "list": ({"type": "array", "items": {"type": "string"}}, [[], TEXTS, ["</parameter></arg_value>]"]]),
    "map": ({"type": "object"}, [{}, {"a b": [1, {"c": "}"}, False, None], "d": {}}]),
}
SCHEMA = {"type": "object", "properties": {name: schema for name, (schema, _) in VALUES.items()}}
FUNCTIONS = [Function(name="get", parameters=SCHEMA), Function(name="get.all", parameters=SCHEMA), Function(name="g")]
EVERY_FORMAT = pytest.mark.parametrize("style", TOOL_FORMATS, ids=lambda style: style.names[0])


def random_calls(rng, most, names=tuple(VALUES)):
    calls = []
    for function in rng.choices(FUNCTIONS, k=rng.randint(1, most)):
        keys = rng.sample(names, rng.randint(0, len(names))) if function.parameters else []
        calls.append((function.name, {key: rng.choice(VALUES[key][1]) for key in keys}))
    return calls


def written(style, calls):
    return style.write([(name, json.dumps(arguments)) for name, arguments in calls])


def parsed(make_parser, text, rng):
    """The content and the calls, which are the same whole, one character at a time, and cut at random."""
    results = []
    for cuts in ([], range(len(text)), sorted(rng.sample(range(len(text)), len(text) // 6))):
        parser, content, calls = make_parser(), "", []
        pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]
        for index, piece in enumerate(pieces):
            for part in parser.feed(piece, last=index == len(pieces) - 1):
                assert text[part.start :].startswith(part.content)
                content += part.content
                for call in part.calls:
                    calls += [[call.name, ""]] if call.id else []
                    calls[call.index][1] += call.arguments
        assert parser.has_calls == bool(calls)
        results.append((content, calls))
    assert results[1:] == results[:-1]
    return content, [(name, json.loads(arguments)) for name, arguments in calls]


def same(first, second):
    """In which 1 is not true."""
    return json.dumps(first, sort_keys=True) == json.dumps(second, sort_keys=True)


class Reading:
    """A format's grammar and parser."""

    def __init__(self, style, kind, functions=FUNCTIONS, parallel=True, value=None):
        source = tool_grammar(style, functions, kind, parallel, None if value is None else SchemaRule(value))
        self.language = byte_grammars().compile(source)
        self._parser = lambda: AnswerSpec(source, "", kind, functions).parser(style, self.language.compiled)

    def __call__(self, text):
        return parsed(self._parser, text, random.Random(0)) if self.language.allows(text) else None


@pytest.mark.parametrize("name", WITH_CALLS)
def test_what_a_template_renders_is_allowed_and_read_back(name):
    model, rng = ModelSetup.open(EngineConfig(model=model_of(name))).served(8192, ""), random.Random(0)
    style, grammars = model.template.tool_format, Grammars(model.vocabulary)
    tools = [tool(f.name, description="d", parameters=f.parameters or {"properties": {}}) for f in FUNCTIONS]
    shown = tools[2:]  # not every template can describe the others
    most = 3 if model.template.traits.parallel_calls else 1
    # One template writes containers as Python does, where the grammar asks for JSON.
    keys = tuple(VALUES)[:6] if name == "qwen3_coder_v2" else tuple(VALUES)
    for choice in ("auto", "required"):
        fields = {"messages": [user("?")], "tool_choice": choice, "chat_template_kwargs": {"enable_thinking": True}}
        answer = answer_spec(Chat.parse(fields | {"tools": tools}), RequestOptions(), style)
        [request] = model.requests([Chat.parse(fields | {"tools": shown})], RequestOptions(), answer, None)
        language = grammars.compile(answer.grammar)
        for _ in range(6):
            calls, thought = random_calls(rng, most, keys), rng.choice(["", "Hm, so."])
            both = [(function, value, json.dumps(value)) for function, value in calls]
            tokens = rendered_turn(name, [user("?")], shown, both, thought)
            guide = Guide(model.vocabulary, request.settings.reasoning, language.start())
            for index, token in enumerate(tokens):
                mask = guide.mask()
                assert (mask is None or mask[token], guide.push(token)) == (True, True), model.detokenize(
                    tokens[: index + 1]
                )
            assert guide.ended

            output = OutputText(request, model.vocabulary)
            texts = [*(output.add(token, may_stop=True) for token in tokens), output.flush()]
            reasoning, text = map("".join, zip(*texts, strict=True))
            assert reasoning.strip() == (thought if thought in model.detokenize(tokens) else "")
            assert same(parsed(lambda: answer.parser(style, language.compiled), text, rng), ("", calls))  # noqa: B023


@EVERY_FORMAT
def test_what_outrider_writes_is_read_back_with_the_text_around_it(style):
    rng, read = random.Random(0), Reading(style, "mixed")
    for _ in range(15):
        calls = random_calls(rng, 1 if style is HARMONY else 3)
        assert same(read(written(style, calls)), ("", calls))
        trigger, after = "" if style.writes_trigger else style.triggers[0], "" if style.bare else " and [so on"
        text = f" One <tool {{two\n{trigger}{written(style, calls)}{after}"
        assert same(read(text), (f" One <tool {{two{after}", calls))
    for text in ("", " \n", "No {need} <for> [it]. ", style.triggers[0][:-1]):
        assert read(text) == (text, [])


@EVERY_FORMAT
def test_whatever_the_grammar_allows_is_read_as_valid_calls(style):
    rng, read, ended = random.Random(0), Reading(style, "calls"), 0
    while ended < 15:
        if (text := read.language.sentence(rng)) is not None:
            content, calls = read(text)
            assert (content, bool(calls)) == ("", True)
            for name, arguments in calls:
                jsonschema.validate(arguments, {"maxProperties": 0} if name == "g" else SCHEMA)
            ended += 1


@EVERY_FORMAT
def test_a_call_that_has_begun_must_be_valid(style):
    read, one = Reading(style, "mixed", parallel=False), [("get", {"count": 1})]
    assert read(written(style, one)) == ("", one)
    assert read(written(style, [("get", {"count": "x"})])) is None
    assert read(written(style, one * 2)) is None
    unknown = written(style, [("got", {})])
    assert read(unknown) == ((unknown, []) if style is LLAMA3 else None)
    assert Reading(style, "calls")("No.") is None


@EVERY_FORMAT
def test_beside_a_json_format_the_answer_is_calls_or_a_value(style):
    read, calls = Reading(style, "either", value={}), [("get", {"count": 1})]
    assert read("\n" + written(style, calls)) == ("", calls)
    assert read(written(style, [("get", {"count": "x"})])) is None
    objects = [{"name": "get"}, {"name": "x", "age": 1}, {"type": "a"}, {}]
    for value in (*objects, objects, [True], True, written(style, calls)):
        for text in (json.dumps(value), "\n" + json.dumps(value, indent=2, ensure_ascii=False)):
            assert read(text) == (text.lstrip(), [])
    assert read("No.") is None


@pytest.mark.parametrize(("written_as", "value"), [("", ""), ("\n", ""), ("a", "a"), ("a\n", "a"), ("a\n\n", "a\n")])
def test_a_closing_tag_ends_a_value_with_or_without_its_line_break(written_as, value):
    parameters = f"<parameter=text>\n{written_as}</parameter>\n<parameter=count>\n1</parameter>"
    text = f"<tool_call>\n<function=get>\n{parameters}\n</function>\n</tool_call>"
    assert Reading(QWEN_XML, "calls")(text) == ("", [("get", {"text": value, "count": 1})])


@pytest.mark.parametrize("kind", ["mixed", "either", "calls"])
@pytest.mark.parametrize(
    ("style", "text"),
    [
        (LLAMA3, '{"type": "function", "name": "get", "parameters": {"count": 1}}'),
        (LLAMA3, '<|python_tag|>{"name":"get","arguments":{"count":1}}'),
        (LLAMA3, '\n{\n    "name": "get",\n    "parameters": {\n        "count": 1\n    }\n}\n'),
        (GRANITE, '<tool_call>[{"name": "get", "arguments": {"count": 1}}]'),
        (GRANITE, '[\n  {"name": "get", "arguments": {"count": 1}}\n]\n'),
        (HERMES, '<tool_call>{"name":"get","arguments":{"count":1}}</tool_call>'),
        (HARMONY, '<|channel|>commentary to=functions.get <|constrain|>json<|message|>{"count":1}'),
        (HARMONY, '<|channel|>commentary to=functions.get<|message|>{"count":1}'),
    ],
)
def test_other_spellings_that_models_use(style, text, kind):
    assert Reading(style, kind, value={} if kind == "either" else None)(text) == ("", [("get", {"count": 1})])


def test_only_at_the_start_of_an_answer_is_bare_json_a_call():
    read, call = Reading(LLAMA3, "mixed"), '{"name": "g", "parameters": {}}'
    for text in ('An example: {"name": "Alice"}', f"An example: {call}", '{"name": "Alice"}', '{"name": "g", "a": 1}'):
        assert read(text) == (text, [])
    assert read(f"{call}; {call}") == ("", [("g", {})] * 2)


@EVERY_FORMAT
def test_256_tools(style):
    properties = {"a": {"type": "string"}, "b": {"type": "string"}, "c": {"type": "integer"}}
    functions = [Function(name=f"tool_{index}", parameters={"properties": properties}) for index in range(256)]
    calls = [("tool_25", {"c": 1, "a": "x"})]
    assert Reading(style, "mixed", functions)(written(style, calls)) == ("", calls)
