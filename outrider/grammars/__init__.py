"""Compiling grammars, outside the decode loop and in processes that can be killed."""
