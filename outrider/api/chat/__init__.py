"""Conversations: how they become a prompt, and how a model writes its reasoning and its tool calls."""
