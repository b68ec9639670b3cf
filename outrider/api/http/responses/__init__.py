"""OpenAI's Responses API: a translation onto a chat request and of its output back, and a store of both."""
