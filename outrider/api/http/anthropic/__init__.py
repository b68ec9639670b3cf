"""Anthropic's Messages API: a translation onto a chat request, and of its output back."""
