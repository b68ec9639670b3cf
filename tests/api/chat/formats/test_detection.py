import pytest

from outrider.api.chat.formats.hermes import HERMES
from outrider.api.chat.formats.mistral import MISTRAL, MISTRAL_LIST
from outrider.api.chat.template import ChatTemplate
from outrider.config import EngineConfig
from outrider.errors import StartupError
from outrider.startup.model_setup import ModelSetup
from tests.support import tiny
from tests.support.prompts import Prompter, tokenizer_for, tool, user
from tests.support.template_models import WITH_CALLS, formats_of, source_of, tokenizer_of


@pytest.mark.parametrize("name", WITH_CALLS)
def test_a_templates_own_formats_are_found(name, caplog):
    template = ChatTemplate(tokenizer_of(name))
    reasoning = template.reasoning_format
    assert (template.tool_format.names[0], reasoning and reasoning.start) == formats_of(name)
    assert template.traits.calls == (name != "deepseekv3")  # which garbles all but the first turn with calls
    assert not caplog.messages


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("smollm2", []),
        ("phi4_mini", []),  # which ends its turns as Harmony ends reasoning
        ("olmo3_instruct", ["--tool-call-parser"]),
        ("lfm2_2_5", ["--tool-call-parser"]),
        ("muse_spark", ["--tool-call-parser", "--reasoning-config"]),
    ],
)
def test_hermes_is_taught_where_no_format_is_known_and_an_unknown_one_draws_a_warning(name, flags, caplog):
    prompter = Prompter(tokenizer_of(name))
    assert [message.split()[-1] for message in caplog.messages] == flags
    assert prompter.template.tool_format is HERMES
    assert '<tool_call>\n{"name": "function_name"' in prompter.text([user("?")], tools=[tool("f")])
    assert bool(prompter.template.reasoning_format) == (name == "lfm2_2_5")


def test_words_in_a_templates_source_do_not_decide():
    source = source_of("qwen3_coder") + "{# ipython <arg_key> [TOOL_CALLS] [THINK] <|channel|>analysis<|message|> #}"
    template = ChatTemplate(tokenizer_for(source))
    assert (template.tool_format.names[0], template.reasoning_format) == ("qwen3_xml", None)


def test_a_template_that_renders_no_calls_is_judged_by_what_it_tells_the_model():
    source = "{% if tools %}Write <|tool_call|> and a list. {{ tools | tojson }}{% endif %}" + tiny.TEMPLATE
    template = ChatTemplate(tokenizer_for(source))
    assert (template.tool_format.names[0], template.traits.tools, template.traits.calls) == ("granite", True, False)


def test_flags_override_what_is_found(target, caplog):
    flags = {"chat_template": source_of("qwen3"), "tool_call_parser": "qwen3_coder", "reasoning_parser": "seed_oss"}
    template = ModelSetup.open(EngineConfig(model=target, **flags)).template
    assert (template.tool_format.names[0], template.reasoning_format.start) == ("qwen3_xml", "<seed:think>")
    prompt = Prompter(tokenizer_of("qwen3"), tool_parser="qwen3_coder").text([user("?")], tools=[tool("f")])
    assert "<function=function_name>\n<parameter=argument_name>\nvalue\n</parameter>\n</function>" in prompt
    assert "<function-name>" not in prompt  # the template's own instructions

    assert ChatTemplate(tokenizer_of("mistral_list"), tool_parser="mistral").tool_format is MISTRAL_LIST
    assert ChatTemplate(tokenizer_of("olmo3_instruct"), tool_parser="mistral").tool_format is MISTRAL
    assert not caplog.messages


@pytest.mark.parametrize(("flag", "name"), [("tool_call_parser", "hermes"), ("reasoning_parser", "deepseek_r1")])
def test_an_unknown_name_stops_the_start(target, flag, name):
    with pytest.raises(StartupError, match=f"--{flag.replace('_', '-')} {name}s is not known; the nearest is {name}"):
        ModelSetup.open(EngineConfig(model=target, **{flag: name + "s"}))
