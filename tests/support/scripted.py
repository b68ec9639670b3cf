"""The HTTP server on the test's own event loop, with a model that says what the test tells it to."""

import contextlib
import json
from dataclasses import replace

import anthropic
import httpx
import openai

from outrider.api.engine import EngineSlot
from outrider.api.guard import Guard
from outrider.api.http.server import serving_http
from outrider.grammars.compiler import GrammarCompiler
from tests.support import tiny
from tests.support.local import local_engine, script

MODEL = "tiny"
CONTEXT = 2048  # of the model behind the `api` fixture
KEY = "the-key"  # of the `api` fixture
WEATHER = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"


def events_of(reply):
    """Returns the name and the data of each server-sent event."""
    frames = [dict(line.split(": ", 1) for line in frame.split("\n")) for frame in reply.text.split("\n\n")[:-1]]
    return [(f.get("event"), f["data"] if f["data"] == "[DONE]" else json.loads(f["data"])) for f in frames]


class Scripted:
    """Only the logits are scripted: templates, grammars, speculation and parsing are real. One request at a time."""

    def __init__(self, local, url, guard):
        self.local, self.url, self.guard = local, url, guard
        self.requests = []
        self.says = "fine"  # or a function of the prompt
        key = guard.api_key or "unused"
        self.http = httpx.AsyncClient(
            base_url=url, timeout=120, trust_env=False, headers={"Authorization": f"Bearer {key}"}
        )
        self.openai = openai.AsyncOpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0)
        self.anthropic = anthropic.AsyncAnthropic(base_url=url, api_key=key, max_retries=0, timeout=120)
        self._submit_all, local.engine.coordinator.submit_all = local.engine.coordinator.submit_all, self._submit

    @property
    def prompt(self):
        """The prompt of the last request that was served."""
        return tiny.tokenizer().decode(self.requests[-1].prompt)

    def _submit(self, requests):
        self.requests += requests
        text = self.says(self.prompt) if callable(self.says) else self.says
        script(self.local, len(requests[-1].prompt), tiny.tokenizer().encode(text))
        return self._submit_all(requests)


@contextlib.asynccontextmanager
async def scripted_server(model, draft=None, *, api_key=None, **flags):
    async with local_engine(model, draft, served_model_name=MODEL, **flags) as local:
        guard, compiler = Guard(api_key), GrammarCompiler(local.engine.model.vocabulary)
        local.engine = replace(local.engine, grammars=compiler)  # the real compiler, so that its errors are tested
        try:
            async with serving_http(EngineSlot(local.engine), guard, "127.0.0.1", 0) as listener:
                server = Scripted(local, f"http://127.0.0.1:{listener.port}", guard)
                async with server.http, server.openai, server.anthropic:
                    yield server
        finally:
            await compiler.close()
