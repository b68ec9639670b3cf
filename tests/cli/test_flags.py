"""The help of the commands, and what they say of other servers' flags."""

import re

import pytest
from click.testing import CliRunner

from outrider.cli import flag_hints, main
from tests.support.cli import settings

SERVE_FLAGS = [flag for each in main.commands["serve"].params for flag in (*each.opts, *each.secondary_opts)]


def test_the_help_of_serve_has_every_flag_in_a_section():
    _, *parts = re.split(r"^(\w[\w ,]+):\n", CliRunner().invoke(main, ["serve", "--help"]).output, flags=re.MULTILINE)
    flags = (re.findall(r"^  (--[\w-]+)", text, re.MULTILINE) for text in parts[1::2])
    sections = dict(zip(parts[::2], flags, strict=True))
    assert list(sections)[:4] == ["Options", "Server", "Model", "Speculation"]
    assert sections["Options"] == ["--config", "--help"]
    assert {"--port", "--api-key"} < set(sections["Server"])
    negations = "--no-draft-ahead", "--no-overlap"  # each shares a line with its flag
    assert {flag for each in sections.values() for flag in each} >= set(SERVE_FLAGS) - {"model", *negations}


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("serve m --speculative-config {}", "--speculative-config is not a known flag; use --draft, with .*"),
        ("serve m --speculative_config.method=ngram", ".*; use --draft, with .*"),
        ("serve m --dtype auto", ".*; leave it out: .* unless --quantization is int8"),
        ("serve m --temp 0", ".*; use temperature in each request"),
        ("generate m --temp 0", ".*; use --temperature"),
        ("serve m -tp 2", "-tp is not a known flag; use --tensor-parallel-size"),
        ("serve m -t 2", "-t is not a known flag; use --threads"),
        ("generate m --prompt -t -tp=2", "-tp is not a known flag; use --tensor-parallel-size"),
        ("serve -md d", "-md is not a known flag; use --draft, .*"),
        ("serve --model m", ".*; use the argument MODEL.*"),
        ("serve m --lora-modules a=b", ".*; use --lora FOLDER_OR_NAME, .*"),
        ("serve m --enable-lora", ".*; use --lora FOLDER_OR_NAME, .*"),
        ("serve m --lora a --lora=b", "--lora takes one adapter, but is given more than once"),
        ("chat --lora a", "--lora needs MODEL"),
        ("serve m --jinja", ".*; leave it out: .*"),
        ("serve m -ctk q8_0", ".*; use --kv-cache-dtype fp8, which needs a GPU"),
        ("serve m --swap-space 4", ".*; Outrider has no offloading"),
        ("serve m --max_model_len 9", ".*; the nearest is --max-model-len"),
        ("serve m --ssl-key-file f", ".*; the nearest is --ssl-keyfile"),
        ("serve m --compilation-config {}", "--compilation-config is not a known flag"),
        ("serve m --max-logprobs 5", "--max-logprobs is not a known flag"),
        ("serve m --no-trust-remote-code", "--no-trust-remote-code is not a known flag"),
        ("serve m --no-draft-ahed", ".*; the nearest is --no-draft-ahead"),
        ("serve m --spec-model d", ".*; use --draft, with .*"),
        ("serve m -n 2", "-n is not a known flag"),  # vLLM's nodes, and llama.cpp's tokens
        ("generate m --alias a", "--alias is not a known flag"),
        ("status --jinja", "--jinja is not a known flag"),
    ],
)
def test_an_unknown_flag_gets_the_right_hint_or_none(command, message):
    done = CliRunner().invoke(main, command.split())
    assert done.exit_code == 2
    assert re.fullmatch(f"Error: {message}", done.stderr.splitlines()[-1])


def test_every_hint_is_for_a_flag_that_serve_lacks_and_names_flags_that_it_has():
    for flag, advice in flag_hints._ADVICE.items():
        assert flag not in SERVE_FLAGS
        assert flag_hints.flag_hint(flag, SERVE_FLAGS) == advice


def test_vllms_flags_for_tools_are_taken(tmp_path):
    (tmp_path / "c.yaml").write_text("enable-auto-tool-choice: true\ntool-call-parser: hermes")
    expected = settings("m", "--tool-call-parser", "hermes")
    assert settings("m", "--enable-auto-tool-choice", "--tool-call-parser", "hermes") == expected
    assert settings("m", "--config", tmp_path / "c.yaml") == expected
