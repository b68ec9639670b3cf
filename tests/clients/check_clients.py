"""Real SDKs and coding agents against the server. `make test-clients` installs them, and runs this with no network.

The model is scripted, but it reads its prompt: it goes on only if the results so far have reached it.
"""

import asyncio
import json
import os
import re
import shutil
from pathlib import Path

import psutil
import pytest
import pytest_asyncio

from tests.support.scripted import MODEL, call, scripted_server
from tests.support.tiny import save_model

pytestmark = pytest.mark.asyncio(loop_scope="module")

HERE = Path(__file__).parent
CLIENTS = Path(os.environ["OUTRIDER_CLIENTS"]).resolve()  # the environment
MANUAL = (HERE.parents[1] / "docs" / "agents.md").read_text()
CONTEXT = 131_072  # the tiny model has a token for nearly each byte
KEY = "the-key"
ANSWER = "It is 19 degrees in Tromsø."
NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "OTEL_SDK_DISABLED": "true",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
}
CODEX_OFFLINE = [
    "-c",
    "analytics.enabled=false",
    "-c",
    "feedback.enabled=false",
    "-c",
    "check_for_update_on_startup=false",
]
LOOPS = [
    *("openai-chat", "openai-responses", "anthropic", "litellm-openai", "litellm-anthropic"),
    *("langchain-chat", "langchain-responses", "langchain-anthropic", "agents-responses", "agents-chat"),
    *("vercel-responses", "vercel-chat", "vercel-compatible", "vercel-anthropic"),
]


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def server(tmp_path_factory):
    interfaces = [name for name, state in psutil.net_if_stats().items() if state.isup]
    assert interfaces == ["lo"], "run this with `make test-clients`, which leaves only loopback"
    model = save_model(tmp_path_factory.mktemp("m"), num_hidden_layers=1, max_position_embeddings=CONTEXT)
    async with scripted_server(model, "ngram", api_key=KEY, pages=CONTEXT // 16, reasoning_config="{}") as server:
        yield server


@pytest.fixture
def run(server, tmp_path):
    """Runs a client in an empty home, with none of the user's variables, and gives what it printed."""

    async def run(*command, **variables):
        server.guard.refusals.clear()
        server.requests.clear()
        path = f"{CLIENTS / 'node_modules' / '.bin'}:{os.environ['PATH']}"
        env = {"HOME": str(tmp_path), "PATH": path, "OUTRIDER_API_KEY": KEY} | NO_TELEMETRY | variables
        pipes = {
            "stdin": asyncio.subprocess.DEVNULL,
            "stdout": asyncio.subprocess.PIPE,
            "stderr": asyncio.subprocess.PIPE,
        }
        process = await asyncio.create_subprocess_exec(*map(str, command), env=env, cwd=tmp_path, **pipes)
        try:
            printed, errors = await asyncio.wait_for(process.communicate(), 240)
        finally:
            if process.returncode is None:
                process.kill()
        refusals = [cause for cause in server.guard.refusals if cause != ("thread_not_found", "thread")]
        assert (process.returncode, refusals) == (0, []), (printed + errors).decode()[-3000:]
        return printed.decode()

    return run


def thinking(text):
    return f"<think>Let me see.</think>\n\n{text}"


def results_in(prompt):
    return "".join(re.findall(r"<tool_response>(.*?)</tool_response>", prompt, re.DOTALL))


@pytest.mark.parametrize("name", LOOPS)
async def test_a_tool_loop_of_three_turns_streamed_and_not(server, run, name):
    turns = [f"First the city.\n{call('find_city', person='Ada')}", call("temperature", city="Tromsø"), ANSWER]

    def says(prompt):
        turn = turns[sum(result in results_in(prompt) for result in ("Tromsø", "19 degrees"))]
        return turn if server.requests[-1].settings.reasoning.HasField("budget") else thinking(turn)

    server.says = says
    if name.startswith("vercel"):
        command = ["node", shutil.copy(HERE / "loops.mjs", CLIENTS)]  # beside the packages that it imports
    else:
        command = [CLIENTS / "venv" / "bin" / "python", HERE / "loops.py"]
    printed = await run(*command, server.url, MODEL, name)
    answers = [json.loads(line) for line in printed.splitlines() if line.startswith("{")]
    assert answers == [{"stream": stream, "answer": ANSWER} for stream in (False, True)]
    assert len(server.requests) == 6
    assert all(part in server.prompt for part in ("First the city.", '"Ada"', "Gives the temperature in a city."))


def from_manual(server, language, word):
    """The manual's settings, for this server."""
    [block] = [block for block in re.findall(rf"```{language}\n(.*?)```", MANUAL, re.DOTALL) if word in block]
    block = block.replace("http://127.0.0.1:8000", server.url).replace("HuggingFaceTB/SmolLM3-3B", MODEL)
    return block.replace("65536", str(CONTEXT))


async def test_codex_calls_a_tool_in_a_namespace(server, run, tmp_path):
    (tmp_path / ".codex").mkdir()
    (tmp_path / ".codex" / "config.toml").write_text(from_manual(server, "toml", "model_provider"))
    server.says = lambda prompt: thinking(ANSWER if results_in(prompt) else call("goals__get_goal"))
    printed = await run("codex", "exec", *CODEX_OFFLINE, "--skip-git-repo-check", "What is the goal?")
    assert (printed.strip(), len(server.requests)) == (ANSWER, 2)
    assert '"goal":' in results_in(server.prompt)


async def test_claude_code_reads_a_file(server, run, tmp_path):
    (note := tmp_path / "note.txt").write_text("19 degrees")
    reads = call("Read", file_path=str(note))
    server.says = lambda prompt: thinking(ANSWER if "19 degrees" in results_in(prompt) else reads)
    settings = from_manual(server, "sh", "ANTHROPIC_BASE_URL")
    printed = await run("sh", "-c", f"{settings}\nexec claude --print 'What does note.txt say?'")
    assert (printed.strip(), len(server.requests)) == (ANSWER, 2)
