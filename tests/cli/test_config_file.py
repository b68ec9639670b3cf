import dataclasses
import json
from pathlib import Path

import pytest
from click.testing import CliRunner

from outrider.cli import main
from outrider.config import EngineConfig
from tests.support.cli import settings

ROOT = Path(__file__).parents[2]
VERSION_1 = ROOT / "tests" / "data" / "config-version-1.yaml"


@pytest.fixture(autouse=True)
def in_the_repository(monkeypatch):
    monkeypatch.chdir(ROOT)
    monkeypatch.delenv("OUTRIDER_API_KEY", raising=False)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_of_version_1_loads_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "c.yaml").write_text(VERSION_1.read_text(), encoding, newline=newline)
    found = settings("--config", tmp_path / "c.yaml")
    expected = {"model": "some/model", "draft_len_schedule": "4:4", "draft_ahead": True, "data_parallel_size": 2}
    expected |= {"placement_timeout": 1000, "api_key": "012345", "max_waiting": 0, "draft_quantization": "none"}
    assert {name: found[name] for name in expected} == expected
    assert json.loads(found["medusa_choices"]) == [[0], [0, 1]]
    assert EngineConfig(model="m", placement=found["placement"]).resources("target") == {"big": 1, "CPU": 0.5}


def test_every_setting_of_the_engine_is_a_flag_with_the_same_default():
    found = settings("m")
    assert EngineConfig(**{f.name: found[f.name] for f in dataclasses.fields(EngineConfig)}) == EngineConfig(model="m")


def test_a_gpu_raises_max_num_seqs_unless_it_was_given(tmp_path):
    (tmp_path / "c.yaml").write_text("max_num_seqs: 64")
    (tmp_path / "empty.yaml").write_text("max_num_seqs:")
    lines = [[], ["--config", tmp_path / "empty.yaml"], ["--max-num-seqs", 64], ["--config", tmp_path / "c.yaml"]]
    configs = [EngineConfig(model="m", max_num_seqs=settings("m", *line)["max_num_seqs"]) for line in lines]
    configs += [EngineConfig(model="m"), EngineConfig(model="m", max_num_seqs=64)]
    assert [config.placed(target_on_gpu=True).max_num_seqs for config in configs] == [256, 256, 64, 64, 256, 64]
    assert {config.placed(target_on_gpu=False).max_num_seqs for config in configs} == {64}


def test_the_command_line_and_the_environment_override_the_file(monkeypatch):
    monkeypatch.setenv("OUTRIDER_API_KEY", "other")
    found = settings("mine", "--port", 1, "--no-draft-ahead", "--config", VERSION_1)
    assert [found[name] for name in ("model", "port", "draft_ahead", "api_key")] == ["mine", 1, False, "other"]


def test_an_empty_key_is_no_way_to_an_open_server():
    done = CliRunner().invoke(main, ["serve", "m"], env={"OUTRIDER_API_KEY": ""})
    assert (done.exit_code, "not empty" in done.output) == (2, True)


def test_other_commands_take_what_concerns_them():
    assert settings("--config", VERSION_1, "--prompt", "a", command="generate")["draft"] == "some/drafter"
    assert [settings("--config", VERSION_1, command="status")[n] for n in ("address", "api_key")] == [
        "[::1]:8002",
        "012345",
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("quantisation: int8", "quantisation is not a known key; the nearest is quantization"),
        ("dtype: bfloat16", "own precision, unless quantization is int8"),
        ("speculative-config: {method: ngram}", "; use draft, with a draft model"),
        ("num_speculative_tokens: 3", "; use max_draft_len to cap"),
        ("enable_prefix_caching: true", "; leave it out: "),
        ("compilation_config: {}", "compilation_config is not a known key\n"),
        ("port: eighty", "port must be a whole number, not 'eighty'"),
        ("port: true", "port must be a whole number, not True"),
        ("port: 70000", "port: 70000 is not in the range"),
        ("worker_tls: 1", "worker_tls must be true or false"),
        ("quantization: int4", "quantization: 'int4' is not one of 'none', 'int8'"),
        ("draft: [a]", "draft must be text"),
        ("api_key: 12345", "api_key must be text (put it in quotes)\n"),
        ("api_key:", "api_key must be text"),
        ("api_key: !secret", "line 2: give api_key once, in quotes\n"),
        ("port: 0100", "port must be a whole number"),
        ("worker_timeout: .nan", "worker_timeout must be a number"),
        ("max-num-seqs: 1\nmax_num_seqs: 2", "line 3: max_num_seqs is given twice"),
        ("placement: {drafter: {}}", "drafter is not a known key; the nearest is draft"),
        ("placement: {draft: {resource: {}}}", "draft.resource is not a known key; the nearest is draft.resources"),
        ("placement: {draft: {resources: {a: many}}}", "draft.resources.a must be a number"),
        ("placement: {draft: 3}", "draft must be an object"),
        ("version: 2", "this release reads version 1, not 2"),
        ("\tport: 1", "line 2: found character"),
        ("- a", "line 2"),
        ("served_model_name: \udce9", "not UTF-8"),
    ],
)
def test_a_bad_file_is_refused_in_one_line(tmp_path, text, message):
    (tmp_path / "c.yaml").write_text(f"model: m\n{text}\n", errors="surrogateescape")
    done = CliRunner().invoke(main, ["serve", "--config", str(tmp_path / "c.yaml")])
    assert (done.exit_code, len(done.output.splitlines())) == (1, 1)
    assert message in done.output
