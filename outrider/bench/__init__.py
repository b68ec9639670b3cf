"""Timing any OpenAI-compatible server."""
