"""The text around a call's name and arguments, described once for the prompt, the grammar and the parser."""

from dataclasses import dataclass

from outrider.grammars.source import WHITE_SPACE

BLANK = r"[ \t\r\n]"


@dataclass(frozen=True)
class Markup:
    """Fixed text that may have several spellings. Pieces are joined with `+`, and a plain string matches itself."""

    written: str = ""  # its usual spelling
    pattern: str = ""  # all of its spellings, as a regular expression that Python and llguidance read alike
    partial: str = ""  # the same for Python only, but it also matches any prefix
    literals: tuple[str, ...] = ()

    def __add__(self, other: "Markup | str") -> "Markup":
        other = markup(other)
        return Markup(
            self.written + other.written,
            self.pattern + other.pattern,
            self.partial + other.partial,
            self.literals + other.literals,
        )

    def __radd__(self, other: str) -> "Markup":
        return markup(other) + self


def markup(text: Markup | str) -> Markup:
    if isinstance(text, Markup):
        return text
    atoms = [each if each.isalnum() or not each.isascii() else rf"\x{ord(each):02x}" for each in text]
    return Markup(text, "".join(atoms), "".join(rf"(?:{atom}|\Z)" for atom in atoms), (text,) if text else ())


def one_of(*spellings: Markup | str) -> Markup:
    """The first spelling is the usual one."""
    choices = [markup(spelling) for spelling in spellings]
    return Markup(
        choices[0].written,
        f"(?:{'|'.join(choice.pattern for choice in choices)})",
        f"(?:{'|'.join(choice.partial for choice in choices)})",
        tuple(literal for choice in choices for literal in choice.literals),
    )


def optional(text: Markup | str) -> Markup:
    """The usual spelling leaves `text` out."""
    return one_of("", text)


def variable(pattern: str, written: str = "") -> Markup:
    """`pattern` must also match every prefix of what it matches."""
    return Markup(written, pattern, pattern)


NOTHING = Markup()
# Each matches any white space or none. They differ only in their usual spelling.
GAP, SPACE, NEWLINE = (variable(WHITE_SPACE, written) for written in ("", " ", "\n"))
CALL_ID = variable("[A-Za-z0-9]{0,9}")


def json_key(name: str) -> Markup:
    return f'"{name}"' + GAP + ":" + SPACE


# For a call that is written as {"name": ..., "arguments": ...}.
JSON_BEFORE_NAME = "{" + GAP + json_key("name") + '"'
JSON_COMMA = GAP + "," + SPACE
JSON_AFTER_NAME = '"' + JSON_COMMA + json_key("arguments")
JSON_END = GAP + "}"
