"""A click command whose help has sections, and whose error for an unknown flag suggests the right one."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import click

from outrider.cli.common import Option
from outrider.cli.flag_hints import flag_hint
from outrider.config import DeviceDefault

_FIRST_SECTION = "Options"


class _SectionOption(click.Option):
    def __init__(self, *arguments: Any, section: str, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self.section = section

    def type_cast_value(self, ctx: click.Context, value: Any) -> Any:
        """Click would turn a device's default into a plain number, as if the user had given it."""
        return value if isinstance(value, DeviceDefault) else super().type_cast_value(ctx, value)


def section(title: str) -> Option:
    """A `click.option` for the flags under this title."""
    return functools.partial(click.option, cls=_SectionOption, section=title)


class OutriderCommand(click.Command):
    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: defaultdict[str, list[tuple[str, str]]] = defaultdict(list, {_FIRST_SECTION: []})
        for option in self._options(ctx):
            if record := option.get_help_record(ctx):
                sections[option.section if isinstance(option, _SectionOption) else _FIRST_SECTION].append(record)
        for title, records in sections.items():
            with formatter.section(title):
                formatter.write_dl(records)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        given = list(args)  # click consumes the list that it parses
        if sum(str(argument).partition("=")[0] == "--lora" for argument in given) > 1:
            # llama.cpp would apply them all, and click would keep only the last.
            raise click.UsageError("--lora takes one adapter, but is given more than once", ctx)
        try:
            return super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            options = self._options(ctx)
            known = [flag for option in options for flag in (*option.opts, *option.secondary_opts)]
            flag = _as_typed(error.option_name, given, options)
            raise click.NoSuchOption(flag, f"{flag} is not a known flag{flag_hint(flag, known)}", ctx=ctx) from None

    def _options(self, ctx: click.Context) -> list[click.Option]:
        return [parameter for parameter in self.get_params(ctx) if isinstance(parameter, click.Option)]


def _as_typed(reported: str, arguments: Sequence[str], options: Sequence[click.Option]) -> str:
    """The whole flag that the user typed. Click reads -tp as -t -p, and would report only -t."""
    if reported.startswith("--"):
        return reported
    take_values = {flag for option in options if not option.is_flag for flag in option.opts}
    flags = (argument for before, argument in itertools.pairwise(["", *arguments]) if before not in take_values)
    return next((flag.partition("=")[0] for flag in flags if flag.startswith(reported)), reported)
