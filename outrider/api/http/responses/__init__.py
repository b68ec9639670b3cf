"""OpenAI's Responses API, without state: a translation onto a chat request, and of its output back."""
