"""Parsing a command line without running the command."""

from outrider.cli import main


def settings(*arguments, command="serve"):
    parent = main.make_context("outrider", [command])
    return main.commands[command].make_context(command, [*map(str, arguments)], parent).params
