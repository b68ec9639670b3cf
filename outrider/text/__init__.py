"""Tokens as bytes, and the phases of reasoning, on which the coordinator and the workers must agree."""
