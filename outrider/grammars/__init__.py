"""Compiles grammars and JSON schemas, outside the decode loop and in processes that can be killed.

docs/architecture.md lists the steps from a schema to a grammar. `shapes.py` defines the terms that they share.
"""
