"""Tiny models with real templates, whose tags are all special tokens."""

import functools
import re
import tempfile

import pytest
from tokenizers import AddedToken, Tokenizer
from transformers import PreTrainedTokenizerFast

from tests.support import templates, tiny

_TAG = re.compile(
    r"""<\|"\|>|\uff5cDSML\uff5c|<(?!/?(?:.DSML|function|parameter))[^\s<>'"{}]{2,30}>|\[/?[A-Z_]{4,}\]"""
)
_TURN_ENDS = re.compile(r"</s>|<\|(im_end|eot_id|return)\|>|<turn\|>|</assistant>|<.end.of.sentence.>")


def _small(call, thought="", before="", between="", after=""):
    """Returns a small template, for a format that none of trl's templates has."""
    return (
        "{{ tools | tojson if tools }}{% for m in messages %}<|start|>{{ m.role }}\n"
        f"{{% if m.reasoning %}}{thought}{{% endif %}}{{{{ m.content }}}}"
        f"{{% for c in m.tool_calls %}}{{{{ {before!r} if loop.first else {between!r} }}}}{call}"
        f"{{{{ {after!r} if loop.last }}}}{{% endfor %}}</s>{{% endfor %}}"
        "{{ '<|start|>assistant\n' if add_generation_prompt }}"
    )


def _dsml(block):
    source = templates.template("deepseekv4_1_flash").replace(" calls>", f"{block}>")
    return re.sub(r'(?<=["\uff5c]) (?=invoke|parameter)', "", source)


_OTHERS = {
    "mistral_list": lambda: _small(
        '{{ (c.function | tojson)[:-1] }}, "id": "{{ c.id }}"}', before="[TOOL_CALLS][", between=", ", after="]"
    ),
    "mistral_ids": lambda: _small(
        "[TOOL_CALLS]{{ c.function.name }}[CALL_ID]{{ c.id }}[ARGS]{{ c.function.arguments | tojson }}"
    ),
    "granite": lambda: _small(
        "{{ c.function | tojson(indent=4) }}",
        "Here is my thought process:{{ m.reasoning }}Here is my response:",
        before="<|tool_call|>[",
        between=",\n",
        after="]",
    ),
    "seed": lambda: _small(
        "<seed:tool_call>\n<function={{ c.function.name }}>\n{% for name, value in c.function.arguments | items %}"
        "<parameter={{ name }}>{{ value if value is string else value | tojson }}</parameter>\n{% endfor %}"
        "</function>\n</seed:tool_call>",
        "<seed:think>{{ m.reasoning }}</seed:think>",
        between="\n",
    ),
    "deepseekv3_2": lambda: _dsml("function_calls"),
    "deepseekv4": lambda: _dsml("tool_calls"),
}

# Maps a prefix of a template's name to its formats of tool calls and of reasoning. The longest prefix wins.
FORMATS = {
    "deepseekv3": ("deepseek_v3", "<think>"),
    "deepseekv3_v4": ("deepseek_v3", None),
    "deepseekv3_v5": ("deepseek_v31", "<think>"),
    "deepseekv3_v6": ("deepseek_v31", "<think>"),
    "deepseekv3_v3": None,
    "deepseekv3_2": ("deepseek_v32", "<think>"),
    "deepseekv4": ("deepseek_v4", "<think>"),
    "deepseekv4_1": ("deepseek_v41", "<think>"),
    **dict.fromkeys(["gemma4", "diffusion_gemma"], ("gemma4", "<|channel>thought\n")),
    **dict.fromkeys(["glm", "laguna"], ("glm45", "<think>")),
    "gptoss": ("openai", "<|channel|>analysis<|message|>"),
    "granite": ("granite", "Here is my thought process:"),
    **dict.fromkeys(["llama3_1", "llama3_2"], ("llama3_json", None)),
    "llama3_1_v2": None,
    **dict.fromkeys(["mistral_large", "mistral_medium"], ("mistral", "[THINK]")),
    **dict.fromkeys(["mistral_list", "mistral_ids"], ("mistral", None)),
    **dict.fromkeys(["nemotron", "qwen3_5", "qwen3_6", "qwen3_8"], ("qwen3_xml", "<think>")),
    "qwen3_coder": ("qwen3_xml", None),
    **dict.fromkeys(["qwen3", "qwen3_instruct_2507_v2"], ("hermes", "<think>")),
    **dict.fromkeys(["qwen2_5", "qwen3_instruct_2507", "qwen3_vl"], ("hermes", None)),
    "qwen2_5_vl": None,
    "seed": ("seed_oss", "<seed:think>"),
}
FAMILIES = ["qwen3", "qwen3_5_think", "glm4moe", "llama3_1", "mistral_medium_3_5", "granite", "gemma4", "gptoss"]
FAMILIES += ["deepseekv4_1_flash"]
_QUICK = {*FAMILIES, *_OTHERS, "glm4_7", "deepseekv3", "deepseekv3_v5"}


def formats_of(name):
    return FORMATS.get(max((start for start in FORMATS if name.startswith(start)), key=len, default=""))


WITH_CALLS = [
    pytest.param(name, marks=[] if name in _QUICK else [pytest.mark.slow])
    for name in [*templates.names(), *_OTHERS]
    if formats_of(name)
]


def source_of(name):
    return _OTHERS[name]() if name in _OTHERS else templates.template(name)


@functools.cache
def tokenizer_of(name):
    backend, source = Tokenizer.from_str(tiny.tokenizer().backend_tokenizer.to_str()), source_of(name)
    tags = {*_TAG.findall(source), *(["<|constrain|>"] if name == "gptoss" else [])}
    backend.add_tokens([AddedToken(tag, special=True, normalized=False) for tag in sorted(tags)])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=source)


@functools.cache
def _folder():
    return tempfile.TemporaryDirectory()


@functools.cache
def model_of(name):
    tokenizer, folder = tokenizer_of(name), f"{_folder().name}/{name}"
    tiny.save_model(
        folder, vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id, max_position_embeddings=8192
    )
    tokenizer.save_pretrained(folder)
    return folder


def rendered_turn(name, messages, tools, calls, reasoning=""):
    """Returns the tokens with which the template itself renders an answer, up to the one that ends it."""
    tokenizer = tokenizer_of(name)
    as_text = name.startswith("deepseekv3") and name != "deepseekv3_2"
    made = [
        {"id": "abcdefghi", "type": "function", "function": {"name": tool, "arguments": text if as_text else value}}
        for tool, value, text in calls
    ]
    answer = {"role": "assistant", "content": "", "tool_calls": made}
    answer |= dict.fromkeys(["reasoning", "reasoning_content", "thinking"], reasoning) if reasoning else {}
    apply = functools.partial(tokenizer.apply_chat_template, tools=tools, return_dict=False, enable_thinking=True)
    prompt, whole = apply(messages, add_generation_prompt=True), apply([*messages, answer])
    shared = next((i for i, (a, b) in enumerate(zip(prompt, whole, strict=False)) if a != b), len(prompt))
    text = tokenizer.decode(whole[shared:])
    # The generation prompt opens reasoning, but the rendered answer has none.
    if "<think>" in tokenizer.decode(prompt[shared:]):
        text = "</think>" + text.removeprefix("</think>")
    ids = tokenizer.encode(_TURN_ENDS.split(text)[0], add_special_tokens=False)
    return ids if text.endswith(("<|call|>", "<|tool_response>")) else [*ids, tokenizer.eos_token_id]
