"""OpenAI's Responses API. Requests are translated to chat requests, and finished responses are stored."""
