"""Requests that several tests of a running server send."""

MESSAGES = [{"role": "user", "content": "the rider rides ahead of the herd, and the herd follows"}]
EXTRA = {"ignore_eos": True, "return_token_ids": True, "speculation": {"draft_len": 3}}
ENDLESS = {"prompt": "a", "max_tokens": 15000, "ignore_eos": True, "speculation": {"draft_len": 1}}
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Lima"]}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}, {"function": {"name": "time"}}]


def chat(server, extra=None, **fields):
    fields = {"max_tokens": 21, "temperature": 0} | fields
    return server.openai.chat.completions.create(
        model="tiny", messages=MESSAGES, extra_body=EXTRA | (extra or {}), **fields
    )
