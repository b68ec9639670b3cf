"""The formats in which models write tool calls and reasoning. Each family has a file, and a line in `registry.py`."""
