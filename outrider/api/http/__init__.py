"""The HTTP front end: OpenAI's chat, completions and Responses APIs, and Anthropic's Messages API."""
