"""`--config`: a YAML file of defaults for the flags."""

import json
import math
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import click
import yaml

from outrider.cli.common import Command
from outrider.cli.flag_hints import key_hint
from outrider.config import GRPC_PORT
from outrider.errors import first_line

FORMAT_VERSION = 1

_STRUCTURED = frozenset({"placement", "reasoning_config", "medusa_choices"})  # their flags take JSON text
_NOT_SETTINGS = frozenset({"config", "detach"})


class _Loader(yaml.SafeLoader):
    """Avoids the traps of YAML 1.1, which allows repeated keys, and reads 4:4 as 244, 0100 as 64 and 1e3 as text."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        names = [key.value.replace("-", "_") for key, _ in node.value if isinstance(key, yaml.ScalarNode)]
        for index, name in enumerate(names):
            if name in names[:index]:
                raise yaml.MarkedYAMLError(
                    problem=f"{name} is given twice", problem_mark=node.value[index][0].start_mark
                )
        return super().construct_mapping(node, deep)

    def resolve(self, kind: type, value: Any, implicit: Any) -> Any:
        is_plain = kind is yaml.ScalarNode and implicit[0]
        if is_plain and (":" in value or re.fullmatch(r"0\d+", value)):
            return self.DEFAULT_SCALAR_TAG
        if is_plain and re.fullmatch(r"\d+(\.\d*)?[eE][-+]?\d+", value):
            return "tag:yaml.org,2002:float"
        return super().resolve(kind, value, implicit)  # type: ignore[no-untyped-call]


def read_config(file: Path, command: click.Command) -> dict[str, Any]:
    """Returns the file's values by parameter name, each checked by its flag's type. Raises ValueError."""
    try:
        given = yaml.load(file.read_bytes(), _Loader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        # The parser's message could quote the API key.
        has_key = re.search(rb"api.key", b"".join(file.read_bytes().splitlines()[line : line + 1]))
        raise ValueError(f"line {line + 1}: {'give api_key once, in quotes' if has_key else error.problem}") from None
    except yaml.YAMLError as error:
        raise ValueError(f"it is not UTF-8 text: {first_line(error)}") from None
    if not isinstance(given, dict | None):
        raise ValueError("it must have a key and a value on each line, such as 'port: 8000'")
    settings = {str(key).replace("-", "_"): value for key, value in (given or {}).items()}
    if (version := settings.pop("version", FORMAT_VERSION)) != FORMAT_VERSION:
        raise ValueError(f"version: this release reads version {FORMAT_VERSION}, not {version!r}")
    parameters = {each.name: each for each in command.params if each.name and each.name not in _NOT_SETTINGS}
    for name in settings:
        if name not in parameters:
            raise ValueError(f"{name} is not a known key{key_hint(name, parameters)}")
    # An empty value means the default. An empty api_key is an error instead, since it would leave the server open.
    return {
        name: _checked(parameters[name], value)
        for name, value in settings.items()
        if value is not None or name == "api_key"
    }


def _checked(parameter: click.Parameter, value: object) -> object:
    kinds: Mapping[type, tuple[tuple[type, ...], str]] = {
        click.types.BoolParamType: ((bool,), "true or false"),
        click.types.IntParamType: ((int,), "a whole number"),
        click.types.FloatParamType: ((int, float), "a number"),
        click.ParamType: ((str,), "text (put it in quotes)"),
    }
    if parameter.name in _STRUCTURED and isinstance(value, dict | list):
        return json.dumps(value, default=str)
    types, wanted = next(kinds[kind] for kind in kinds if isinstance(parameter.type, kind))
    if isinstance(value, str) and isinstance(parameter.type, click.Path):
        value = os.path.expanduser(value)
    is_nan = isinstance(value, float) and math.isnan(value)
    if type(value) not in types or is_nan:
        shown = "" if parameter.name == "api_key" else f", not {value!r}"
        wanted = f"one of {', '.join(parameter.type.choices)}" if isinstance(parameter.type, click.Choice) else wanted
        raise ValueError(f"{parameter.name} must be {wanted}{shown}")
    try:
        parameter.type.convert(value, None, None)
    except click.BadParameter as error:
        raise ValueError(f"{parameter.name}: {error.message}") from None
    return value


def _load_config(context: click.Context, _option: click.Parameter, file: Path | None) -> None:
    """One file serves every command: each takes those of `serve`'s settings that it has."""
    root = context.find_root().command
    assert isinstance(root, click.Group)
    try:
        context.default_map = settings = read_config(file, root.commands["serve"]) if file else {}
    except (ValueError, OSError) as error:
        raise click.ClickException(f"cannot use {file}: {error}") from None
    if file:  # client commands derive the server's address and certificate from its settings
        from outrider.wire.transport import host_and_port

        host = settings.get("host", "0.0.0.0")
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        settings["address"] = host_and_port(host, settings.get("grpc_port", GRPC_PORT))
        settings["tls_ca"] = settings.get("ssl_certfile")


def config_option(meaning: str) -> Callable[[Command], Command]:
    file = click.Path(exists=True, dir_okay=False, path_type=Path)
    return click.option("--config", type=file, is_eager=True, expose_value=False, callback=_load_config, help=meaning)
