"""Rewrites a template's source so that it marks the control tokens that it writes itself."""

from collections.abc import Callable
from typing import NamedTuple

import jinja2
from transformers.utils.chat_template_utils import _compile_jinja_template

from outrider.api.chat.control_tokens import ControlTokens


class _Lexeme(NamedTuple):
    kind: str
    text: str  # for a string literal, its decoded value

    @property
    def is_literal(self) -> bool:
        return self.kind in ("string", "data")


def _lexemes(source: str) -> list[_Lexeme]:
    try:
        lexer = _compile_jinja_template(source).environment.lexer
    except jinja2.TemplateSyntaxError:  # the error is reported when a request needs the template
        return [_Lexeme("broken", source)]
    return [
        _Lexeme(kind, next(lexer.wrap([(line, kind, text)])).value if kind == "string" else text)
        for line, kind, text in lexer.tokeniter(source, None)
    ]


def _source(lexemes: list[_Lexeme]) -> str:
    """Joins lexemes into source. Plain text becomes an expression, so that a final brace cannot join the next tag."""

    def written(lexeme: _Lexeme) -> str:
        if lexeme.kind == "data":
            return "{{ " + ascii(lexeme.text) + " }}"
        return ascii(lexeme.text) if lexeme.kind == "string" else lexeme.text

    return "".join(written(lexeme) for lexeme in lexemes if lexeme.kind not in ("raw_begin", "raw_end"))


def literal_text(source: str) -> str:
    return "\0".join(lexeme.text for lexeme in _lexemes(source) if lexeme.is_literal)


def marked_source(source: str, controls: ControlTokens, render_samples: Callable[[str], str]) -> str:
    """Returns the source with its control tokens marked.

    `render_samples` renders a source with conversations that spell no control token themselves.

    Some templates build a token from parts, as in `'<|' + role + '|>'`. Such a beginning is marked only if the samples
    show that it begins a control token, because others, as in `'<' + key + '>'`, are followed by a user's text.
    """

    def unmarked(lexemes: list[_Lexeme]) -> list[str]:
        return [spelling for _, spelling in controls.find(render_samples(_source(lexemes)))]

    lexemes = [each._replace(text=controls.mark(each.text)) if each.is_literal else each for each in _lexemes(source)]
    built = unmarked(lexemes)
    for index, lexeme in enumerate(lexemes):
        beginnings = {spelling[:length] for spelling in built for length in range(1, len(spelling))}
        if lexeme.is_literal and (end := max(filter(lexeme.text.endswith, beginnings), key=len, default="")):
            trial = list(lexemes)
            trial[index] = lexeme._replace(text=lexeme.text.removesuffix(end) + controls.mark_start(end))
            if len(still_built := unmarked(trial)) < len(built):
                lexemes, built = trial, still_built
    return _source(lexemes)
