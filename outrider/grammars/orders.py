"""Rules for an object's members, in the schema's order or in any order, and for array items that may not repeat.

Each function returns a rule for one or more members. llguidance gives a rule a 64-bit parameter, which is used here to
record what has been written.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from outrider.grammars.lark import Lark, repeated

PARAMETER_BITS = 64


@dataclass(frozen=True)
class Member:
    symbols: str
    required: bool = False


@dataclass(frozen=True)
class MemberList:
    listed: Sequence[Member]
    other: str | None  # an unlisted member, which may come any number of times
    separator: str
    least: int = 0
    most: int | None = None

    @property
    def required(self) -> int:
        return sum(member.required for member in self.listed)

    @property
    def is_counted(self) -> bool:
        """Whether `least` or `most` rules anything out, so that the grammar must count members."""
        is_capped = self.most is not None and (self.other is not None or self.most < len(self.listed))
        return is_capped or self.least > max(1, self.required)


def separated(lark: Lark, symbol: str, separator: str, least: int, most: int | None) -> str:
    further = repeated(lark.rule(f"{separator} {symbol}"), max(least - 1, 0), most - 1 if most else most)
    return lark.rule(f"{symbol} {further}")


def in_order(lark: Lark, members: MemberList) -> str:
    if not members.listed:
        return separated(lark, members.other or "", members.separator, members.least, members.most)
    if members.is_counted:
        return _counted_in_order(lark, members)
    others = [Member(separated(lark, members.other, members.separator, 0, None))] if members.other else []
    return _joined(lark, [*members.listed, *others], members.separator).symbols


def _joined(lark: Lark, members: Sequence[Member], separator: str) -> Member:
    """Joins by halves, because a chain of thousands of rules would be too deep for llguidance's compiler and parser."""
    if len(members) == 1:
        return members[0]
    middle = len(members) // 2
    first, second = _joined(lark, members[:middle], separator), _joined(lark, members[middle:], separator)
    options = [f"{first.symbols} {separator} {second.symbols}"]
    options += [own.symbols for own, other in ((first, second), (second, first)) if not other.required]
    return Member(lark.rule(*options), first.required or second.required)


def _counted_in_order(lark: Lark, members: MemberList) -> str:
    """The rule's parameter counts the members so far. No choice is offered that would leave no way to finish."""
    least, most = members.least, members.most or 2**31
    rest = ""
    if members.other:
        rest = lark.new_name()
        more = f"{members.other} {members.separator} {rest}::incr(_) %if lt(_, {most - 1})"
        lark.define(f"{rest}::_", [more, f"{members.other} %if ge(_, {max(least - 1, 0)})"])
    required = 0  # the required members after the current one
    available = least if members.other else 0  # the members that can be written after it
    for member in reversed(members.listed):
        options = []
        if rest:
            room = most - max(required, 1)
            options.append(f"{member.symbols} {members.separator} {rest}::incr(_) %if lt(_, {max(room, 0)})")
        if not required:
            options.append(f"{member.symbols} %if ge(_, {max(least - 1, 0)})")
        if rest and not member.required:
            options.append(f"{rest}::_ %if ge(_, {max(least - available, 0)})")
        if member.required:
            required += 1
        available += 1
        rest = lark.new_name()
        lark.define(f"{rest}::_", options)
    return f"{rest}::0"


def in_any_order(lark: Lark, members: MemberList) -> str:
    """The parameter has a bit for each listed member. If there are bounds, its higher bits count the optional ones.

    If the bits run out, the remaining optional members may repeat. If even that is not enough, the schema's order is
    used.
    """
    required, is_counted = members.required, members.is_counted
    width = max(members.least, members.most or 0).bit_length() if is_counted else 0
    listed = sorted(members.listed, key=lambda member: not member.required)
    bits_needed = len(listed) + width if is_counted else required
    if not listed or bits_needed > PARAMETER_BITS:
        return in_order(lark, members)
    repeatable = [member.symbols for member in listed[PARAMETER_BITS:]] + ([members.other] if members.other else [])
    listed = listed[:PARAMETER_BITS]
    name, count = lark.new_name(), f"[{len(listed)}:{len(listed) + width}]"
    has_required = [f"is_ones([0:{required}])"] if required else []

    def has_room(added: int) -> list[str]:
        """Returns the conditions for another optional member, once `added` more have been counted."""
        return [f"lt({count}, {max(members.most - required - added, 0)})"] if is_counted and members.most else []

    def after(added: int) -> str:
        """Returns the rule for what follows a member that adds `added` to the count."""
        may_go_on = has_room(added) if repeatable else [f"not(is_ones([0:{len(listed)}]))", *has_room(added)]
        if has_room(added) and required:
            may_go_on = [f"or(not({has_required[0]}), {_all(may_go_on)})"]
        has_enough = [f"ge({count}, {max(members.least - required - added, 0)})"] if is_counted else []
        further = f"{members.separator} {name}::{f'incr({count})' if added else '_'}" + _condition(may_go_on)
        lark.define(f"{(rule := lark.new_name())}::_", [further, '""' + _condition(has_required + has_enough)])
        return rule

    after_required = after(0)
    after_optional = after(1) if is_counted else after_required
    options = [
        f"{member.symbols} {after_required}::set_bit({bit})" + _condition([f"bit_clear({bit})"])
        if member.required
        else f"{member.symbols} {after_optional}::set_bit({bit})" + _condition([f"bit_clear({bit})", *has_room(0)])
        for bit, member in enumerate(listed)
    ]
    options += [f"{symbols} {after_optional}::_" + _condition(has_room(0)) for symbols in repeatable]
    lark.define(f"{name}::_", options)
    return f"{name}::0"


def _all(conditions: Sequence[str]) -> str:
    return conditions[0] if len(conditions) == 1 else f"and({conditions[0]}, {_all(conditions[1:])})"


def _condition(conditions: Sequence[str]) -> str:
    return f" %if {_all(conditions)}" if conditions else ""
