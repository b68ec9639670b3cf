"""Anthropic's Messages API. Requests are translated to chat requests, and the output is translated back."""
