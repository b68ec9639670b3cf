"""The real chat templates of most model families, as the `trl` distribution ships them."""

import functools
from importlib.metadata import distribution
from pathlib import Path


@functools.cache
def _folder():
    """Locates the templates without importing `trl`, which is installed without its dependencies."""
    return Path(distribution("trl").locate_file("trl/chat_templates"))


def names():
    """Returns the templates that models come with, without trl's variants for training."""
    return sorted(path.stem for path in _folder().glob("*.jinja") if not path.stem.endswith("_training"))


def template(name):
    return (_folder() / f"{name}.jinja").read_text(encoding="utf-8")
