"""Completes a Lark grammar with the rules for its JSON schemas."""

from dataclasses import dataclass, field

from outrider.grammars.cases import Cases
from outrider.grammars.lark import Lark
from outrider.grammars.parameters import ParameterRules
from outrider.grammars.source import WHITE_SPACE, GrammarError, GrammarSource, ParameterTypes, SchemaRule
from outrider.grammars.values import ValueRules


@dataclass
class LarkGrammar:
    text: str = ""
    warnings: list[str] = field(default_factory=list)
    parameter_types: dict[str, ParameterTypes] = field(default_factory=dict)


def lark_grammar(source: GrammarSource) -> LarkGrammar:
    lark, grammar = Lark(), LarkGrammar()
    lark.define("WS", [f"/{WHITE_SPACE}/"])
    for name, rule in source.schemas.items():
        owner = f"{rule.owner}: " if rule.owner else ""
        try:
            values = _define(lark, name, rule, grammar.parameter_types)
        except GrammarError as error:
            raise GrammarError(f"{owner}{error}") from None
        if values.gaps and rule.strict:
            raise GrammarError(owner + next(iter(values.gaps)))
        grammar.warnings += [owner + message for message in [*values.gaps, *values.omissions]]
    grammar.text = f"{source.lark}\n{lark}\n"
    return grammar


def check_has_value(cases: Cases) -> None:
    if not cases.has_value(cases.root):
        raise GrammarError(f"the schema at {cases.pointer_without_value()} allows no value")


def _define(lark: Lark, name: str, rule: SchemaRule, parameter_types: dict[str, ParameterTypes]) -> ValueRules:
    values = ValueRules(lark, rule)
    check_has_value(values.cases)
    if rule.parameters:
        objects = [case for case in values.cases.of(values.cases.root) if case.kind == "object"]
        if not objects:
            raise GrammarError("the schema at # allows no object")
        parameters = ParameterRules(lark, values, rule.parameters, objects)
        lark.define(name, parameters.options())
        parameter_types[name] = parameters.types
    else:
        lark.define(name, [values.symbol(values.cases.root)])
    values.finish()
    return values
