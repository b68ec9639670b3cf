"""The manual's examples are run, and what it names exists."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import click
import pytest
import torch

from outrider.cli import main
from outrider.cli.config_file import read_config
from outrider.models.architectures import ARCHITECTURES
from outrider.workers.drafters import registry
from tests.support.local import load, local_engine, logits_of, random_tokens
from tests.support.oracle import expected_logits
from tests.support.tiny import save_model

ROOT = Path(__file__).parents[2]
PAGES = {page: page.read_text() for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"))}


def blocks(language):
    return [block for text in PAGES.values() for block in re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)]


def commands(program):
    lines = [line for block in blocks("sh") for line in block.replace("\\\n", "").splitlines()]
    return [line for line in lines if re.match(rf"(\.venv/bin/)?{program} ", line)]


def pointed_at(server, example):
    return example.replace("http://127.0.0.1:8000", server.url).replace("127.0.0.1:50051", server.grpc)


@pytest.mark.parametrize(
    "example", [b for b in blocks("python") if "127.0.0.1" in b], ids=lambda b: b.split("\n")[-2][:40]
)
def test_the_examples_for_a_running_server_print_an_answer(server, example, capsys):
    exec(pointed_at(server, example), {})
    assert capsys.readouterr().out.strip()


@pytest.mark.slow
def test_the_batch_example_prints_answers(target):
    [example] = [block for block in blocks("python") if "outrider.LLM" in block]
    script = re.sub(r"HuggingFaceTB/[\w.-]+", target, example)
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.strip()


@pytest.mark.parametrize("prefix", ["assumed_prefix", "stem"], ids=["as shown", "as released"])
async def test_the_example_drafter_is_served_by_name_once_it_is_registered(target, monkeypatch, prefix):
    [example], defined = [block for block in blocks("python") if "class EchoDrafter" in block], {}
    exec(example.replace("assumed_prefix", prefix), defined)
    monkeypatch.setitem(registry.WEIGHTLESS, "echo", defined["EchoDrafter"])
    async with local_engine(target, draft="echo") as local:
        completion = await local.complete([5], logit_bias={9: 100}, max_tokens=9, speculation={"draft_len": 3})
    assert (completion.token_ids, completion.speculation.accepted) == ([9] * 9, 6)


def test_the_example_architecture_matches_transformers_once_it_is_registered(tmp_path, monkeypatch):
    [example], defined = [block for block in blocks("python") if "def gemma" in block], {}
    exec(example, defined)
    monkeypatch.setitem(ARCHITECTURES, "gemma", defined["gemma"])
    folder, tokens = save_model(tmp_path, "gemma", head_dim=16), random_tokens(20)
    torch.testing.assert_close(logits_of(load(folder), tokens), expected_logits(folder, tokens), atol=0.02, rtol=0)


def test_every_native_architecture_is_documented():
    named = set(re.findall(r"`(\w+)`", PAGES[ROOT / "docs" / "models.md"]))
    assert {model_type.removesuffix("_text") for model_type in ARCHITECTURES} <= named


def test_no_python_example_is_left_out():
    assert all(
        re.search(r"127\.0\.0\.1|outrider\.LLM|class EchoDrafter|def gemma", block) for block in blocks("python")
    )


@pytest.mark.parametrize("line", commands("curl") + commands("grpcurl"), ids=lambda line: line[:45])
def test_the_shell_examples_get_an_answer(server, line):
    if not shutil.which(program := line.split()[0]):
        pytest.skip(f"needs {program}")
    try:
        done = subprocess.run(
            pointed_at(server, line), shell=True, capture_output=True, check=True, env=os.environ | {"no_proxy": "*"}
        )
    finally:
        server.http.post("/speculation", json={"enabled": True})
    assert json.JSONDecoder().raw_decode(done.stdout.decode())[0].keys() & {"choices", "enabled", "text", "tokenIds"}


def test_the_commands_take_the_flags_that_the_examples_give_them(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "deploy", tmp_path / "deploy").parent)
    shutil.copy("deploy/outrider.yaml", ".")
    for name in ("prompts.jsonl", *re.findall(r"--compare (\S+)", "".join(PAGES.values()))):
        Path(name).write_text('{"label": "", "by_category": {}, "decode_tok_s": 1}')
    examples = [shlex.split(line, comments=True) for line in commands("outrider") if "MODEL" not in line]
    assert len(examples) > 6
    for _, name, *arguments in examples:
        main.commands[name].make_context(name, arguments, click.Context(main)).close()
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert set(re.findall(r"(?:^|`)make ([\w-]+)", "".join(PAGES.values()), re.MULTILINE)) <= set(targets)


def test_the_config_examples_load(tmp_path):
    for block in blocks("yaml"):
        (tmp_path / "c.yaml").write_text(block)
        assert read_config(tmp_path / "c.yaml", main.commands["serve"])


def test_every_flag_of_serve_is_documented():
    flags = {flag for parameter in main.commands["serve"].params for flag in parameter.opts if flag.startswith("--")}
    assert flags <= set(re.findall(r"`(--[\w-]+)`", PAGES[ROOT / "docs" / "serving.md"]))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_paths_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page]):
        file = (page.parent / path).resolve() if path else page
        assert file.exists()
        headings = re.findall(r"^#+ (.*)", PAGES[file], re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
    for path in re.findall(r"`(\w+/[\w/.-]*\.(?:py|h|yaml))`", PAGES[page]):
        assert (ROOT / path).exists() or (ROOT / "outrider" / path).exists(), path
