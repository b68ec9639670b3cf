import json
import re
import subprocess
import sys
from xml.etree import ElementTree

import psutil
import pytest
from click.testing import CliRunner

from outrider.bench.plot import plot
from outrider.bench.prompts import Prompt, read_prompts
from outrider.cli import main
from outrider.cli.figures import describe
from outrider.errors import OutriderError
from outrider.results import Chunk, SpeculationStats, Timings, Usage
from tests.support.server import OUTRIDER


@pytest.mark.slow
def test_generate_with_a_real_model():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    flags = ["--draft", name, "--draft-len-schedule", "1:3", "--quantization", "int8", "--max-tokens", "40"]
    command = [*OUTRIDER, "generate", name, *flags, "--raw", "--prompt", "1, 2, 3, 4,"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stdout.startswith(" 5, 6, 7, 8, 9, 10,")
    assert re.search(r"decode +40 tokens, [\d.]+ tokens/s\nacceptance +(\d+) of \1 drafted", done.stderr)


def test_bench_prints_a_table_and_writes_json(server, tmp_path):
    extra = json.dumps({"ignore_eos": True, "speculation": {"draft_len": 2}})
    flags = ["--limit", "6", "--concurrency", "3", "--max-tokens", "10", "--extra-body", extra]
    result = CliRunner().invoke(main, ["bench", f"{server.url}/v1", *flags, "--json", str(tmp_path / "out.json")])
    assert re.search(r"^all +6 +60 .* 2\.50 +2\.50 +100% +3\.00$", result.stdout, re.MULTILINE)
    figures = json.loads((tmp_path / "out.json").read_text())
    assert (figures["model"], figures["tokens"], figures["by_category"]["writing"]["requests"]) == ("tiny", 60, 2)
    assert figures["output_tok_s"] == 60 / figures["seconds"]
    assert sum(figures["phase_shares"].values()) == pytest.approx(1)

    flags += ["--plot", tmp_path / "out.svg", "--label", "<a & b>", "--compare"]
    assert not CliRunner().invoke(main, ["bench", server.url, *flags, tmp_path / "out.json"]).exit_code
    texts = [element.text for element in ElementTree.parse(tmp_path / "out.svg").iter()]
    assert {"<a & b>", figures["label"], "writing", f"{figures['decode_tok_s']:.1f}"} < set(texts)
    assert "is not what --json writes" in CliRunner().invoke(main, ["bench", server.url, *flags, __file__]).stderr

    alone = ["bench", "--plot-only", "--plot", tmp_path / "out.svg"]
    assert "needs --compare" in CliRunner().invoke(main, alone).stderr
    assert not CliRunner().invoke(main, [*alone, "--compare", tmp_path / "out.json"]).exit_code
    assert (tmp_path / "out.svg").read_text().count(figures["label"]) == 1


def test_bench_sends_a_rows_messages_with_its_request_fields(server, tmp_path):
    row = {"messages": [{"role": "system", "content": "be brief"}, {"role": "user", "content": "the herd " * 20}]}
    row |= {"max_tokens": 3, "model": "another", "source": "a log", "request": {"ignore_eos": True}}
    (path := tmp_path / "rows.jsonl").write_text(json.dumps(row))
    figures = json.loads(CliRunner().invoke(main, ["bench", server.url, str(path), "--json", "-"]).stdout)
    prompt_tokens = server.http.post("/tokenize", json={"messages": row["messages"]}).json()["count"]
    computed = figures["prefill_tok_s"] * figures["median_first_token_s"]
    assert (figures["tokens"], round(computed) + figures["cached_tokens"]) == (3, prompt_tokens)
    with pytest.raises(OutriderError, match='line 1: expected an object with a string "prompt"'):
        read_prompts(path)  # as `train` does


def test_bench_takes_a_null_as_absent_and_names_the_fields_that_it_does_not_send(server, tmp_path):
    rows = [{"messages": [{"role": "user", "content": "a"}], "max_tokens": None}, {"prompt": "a", "n": 2, "id": 1}]
    (path := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    flags = ["--max-tokens", "3", "--extra-body", '{"ignore_eos": true}', "--json", "-"]
    result = CliRunner().invoke(main, ["bench", server.url, str(path), *flags])
    assert json.loads(result.stdout)["tokens"] == 6
    assert 'only the fields in "request" are sent, and not n\n' in result.stderr


def test_bench_says_what_the_server_refused(server):
    result = CliRunner().invoke(main, ["bench", server.url, "--temperature", "-1"])
    assert result.exit_code == 1
    assert re.fullmatch(r"Error: .* answered 400: .*temperature.*\n", result.stderr)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_prompt_file_as_windows_saves_it(tmp_path, encoding):
    path = tmp_path / "prompts.jsonl"
    path.write_bytes('{"prompt": "é\u2028", "id": 1}\r\n\r\n{"prompt": "b", "category": "c"}'.encode(encoding))
    assert read_prompts(path) == [Prompt("é\u2028"), Prompt("b", "c")]


@pytest.mark.parametrize(
    "line", ["plain text", "[]", '{"text": "a"}', '{"messages": []}', '{"prompt": "a", "request": 1}']
)
def test_a_bad_line_of_a_prompt_file_is_named(tmp_path, line):
    (path := tmp_path / "prompts.jsonl").write_text('{"prompt": "a"}\n' + line)
    with pytest.raises(OutriderError, match="line 2"):
        read_prompts(path, conversations=True)


def test_chat_keeps_the_conversation_until_it_is_cleared(server):
    flags = ["--address", server.grpc, "--max-tokens", "6", "--temperature", "0"]
    result = CliRunner().invoke(main, ["chat", *flags], input="one\none\n/clear\none\n/exit\n")
    first, second, third = re.findall(r"> ([^>]+?)\ntarget  ", result.output.replace("> \n", ""), re.DOTALL)
    assert result.exit_code == 0
    assert first == third != second


def test_chat_sends_no_command_to_the_model(server):
    result = CliRunner().invoke(main, ["chat", "--address", server.grpc, "--max-tokens", "1"], input="/help\n/claer\n")
    assert result.stderr.count("/clear starts afresh") == 3
    assert "/claer is not a command" in result.stderr
    assert "prefill" not in result.stderr


def test_an_answer_that_timed_out_in_the_queue_is_described():
    figures = {"usage": Usage(9, 0, 0, 0, 0, 0), "speculation": SpeculationStats(0, 0, 0, [], 0, None, None)}
    last = Chunk(finish_reason="length", stop_reason="timeout", timings=Timings(2, 0, 0), **figures)
    assert describe(last) == "timed out before the first token, after 2.0 s in the queue"


def test_an_answers_figures_lead_with_every_pass_and_end_with_its_warnings():
    stats = SpeculationStats.total([SpeculationStats(2, 3, 3, [2, 1], 0, None, None, passes=21, tokens=24, forced=3)])
    figures = {"usage": Usage(9, 24, 0, 0, 0, 0), "speculation": stats, "timings": Timings(0, 1, 1)}
    assert describe(Chunk(warnings=["not\nenforced: é\x1b[2J"], **figures)).splitlines() == [
        "target      1.14 tokens a pass (24 in 21), or 1.00 without the 3 forced",
        "prefill     9 tokens, 9.0 tokens/s",
        "decode      24 tokens, 23.0 tokens/s",
        "acceptance  3 of 3 drafted tokens (100%), in 2 of the passes",
        "warning     not\\nenforced: é\\x1b[2J",
    ]


def test_any_label_makes_a_valid_plot():
    run = {"label": "a\x1b[1m\ud800", "decode_tok_s": 1, "by_category": {"\x00b": {"decode_tok_s": 2}}}
    texts = {element.text for element in ElementTree.fromstring(plot([run]).encode()).iter()}
    assert {"a\ufffd[1m\ufffd", "\ufffdb"} < texts


@pytest.mark.parametrize("after_another", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_llm_in_a_script_that_never_closes_it(target, after_another):
    code = f"""
import json, os, outrider
before = dict(os.environ)
if {after_another}:
    with outrider.LLM({target!r}) as first:
        assert first.generate("a", max_tokens=1)[0].token_ids
llm = outrider.LLM({target!r}, draft={target!r}, max_num_seqs=2, max_waiting=0)
expected = llm.generate(["the herd", [5, 6]] * 40, max_tokens=9, temperature=0, speculation={{"max_draft_len": 0}})
results = llm.generate(["the herd", [5, 6]] * 40, max_tokens=9, temperature=0, speculation={{"draft_len": 2}})
assert [r.token_ids for r in results] == [r.token_ids for r in expected] and results[0].speculation.accepted
assert [len(r.choices) for r in llm.generate(["a"] * 5, n=20, max_tokens=3)] == [20] * 5
[reply] = llm.chat([{{"role": "user", "content": "?"}}], structured_outputs={{"choice": ["a", "b"]}}, n=2)
assert [choice.text in "ab" for choice in reply.choices] == [True, True]
assert "".join(chunk.text for chunk in llm.stream("the herd", max_tokens=9, temperature=0)) == results[0].text
assert not {{name for name in os.environ.keys() - before.keys() if "RAY" in name}}
assert os.environ["HOME"] == before["HOME"]
print(json.dumps([worker["pid"] for worker in llm.status()["workers"]]))
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=200)
    assert (done.returncode, "Traceback" in done.stderr) == (0, False), done.stderr
    assert [psutil.pid_exists(pid) for pid in json.loads(done.stdout)] == [False, False]


def test_a_malformed_schedule_is_a_usage_error():
    result = CliRunner().invoke(main, ["serve", "model", "--draft-len-schedule", "4"])
    assert result.exit_code == 2
    assert "BATCH:LENGTH" in result.stderr
