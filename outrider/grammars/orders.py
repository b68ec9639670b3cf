"""Rules for the members of an object, in the schema's order or in any, and for items that may not repeat.

Each function returns a rule for one member or more. llguidance gives a rule a parameter of 64 bits, which here
records what has been written.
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
    other: str | None  # may come any number of times
    separator: str
    least: int = 0
    most: int | None = None

    @property
    def required(self) -> int:
        return sum(member.required for member in self.listed)

    @property
    def is_counted(self) -> bool:
        """Whether the bounds forbid anything."""
        is_capped = self.most is not None and (self.other is not None or self.most < len(self.listed))
        return is_capped or self.least > max(1, self.required)


def separated(lark: Lark, symbol: str, separator: str, least: int, most: int | None) -> str:
    further = repeated(lark.rule(f"{separator} {symbol}"), max(least - 1, 0), most and most - 1)
    return lark.rule(f"{symbol} {further}")


def in_order(lark: Lark, members: MemberList) -> str:
    if not members.listed:
        return separated(lark, members.other or "", members.separator, members.least, members.most)
    if members.is_counted:
        return _counted_in_order(lark, members)
    others = [Member(separated(lark, members.other, members.separator, 0, None))] if members.other else []
    return _joined(lark, [*members.listed, *others], members.separator).symbols


def _joined(lark: Lark, members: Sequence[Member], separator: str) -> Member:
    """By halves, since a chain of thousands of rules would be deep for llguidance's compiler and its parser."""
    if len(members) == 1:
        return members[0]
    middle = len(members) // 2
    first, second = _joined(lark, members[:middle], separator), _joined(lark, members[middle:], separator)
    options = [f"{first.symbols} {separator} {second.symbols}"]
    options += [own.symbols for own, other in ((first, second), (second, first)) if not other.required]
    return Member(lark.rule(*options), first.required or second.required)


def _counted_in_order(lark: Lark, members: MemberList) -> str:
    """The parameter is the number of members so far. No choice is offered that would leave no way to finish."""
    least, most = members.least, members.most or 2**31
    rest = ""
    if members.other:
        rest = lark.new_name()
        more = f"{members.other} {members.separator} {rest}::incr(_) %if lt(_, {most - 1})"
        lark.define(f"{rest}::_", [more, f"{members.other} %if ge(_, {max(least - 1, 0)})"])
    required, available = 0, least if members.other else 0  # after this member
    for member in reversed(members.listed):
        options = []
        if rest:
            room = most - max(required, 1)
            options.append(f"{member.symbols} {members.separator} {rest}::incr(_) %if lt(_, {max(room, 0)})")
        if not required:
            options.append(f"{member.symbols} %if ge(_, {max(least - 1, 0)})")
        if rest and not member.required:
            options.append(f"{rest}::_ %if ge(_, {max(least - available, 0)})")
        rest, required, available = lark.new_name(), required + member.required, available + 1
        lark.define(f"{rest}::_", options)
    return f"{rest}::0"


def in_any_order(lark: Lark, members: MemberList) -> str:
    """A bit for each listed member, and above them a count of the optional ones if there are bounds.

    Where the bits run out, optional members may repeat. If that will not do, the order is the schema's.
    """
    required, is_counted = members.required, members.is_counted
    width = max(members.least, members.most or 0).bit_length() if is_counted else 0
    listed = sorted(members.listed, key=lambda member: not member.required)
    if not listed or (len(listed) + width if is_counted else required) > PARAMETER_BITS:
        return in_order(lark, members)
    repeatable = [member.symbols for member in listed[PARAMETER_BITS:]] + ([members.other] if members.other else [])
    listed = listed[:PARAMETER_BITS]
    name, count = lark.new_name(), f"[{len(listed)}:{len(listed) + width}]"
    has_required = [f"is_ones([0:{required}])"] if required else []

    def has_room(added: int) -> list[str]:
        """For another optional member, once `added` have been counted."""
        return [f"lt({count}, {max(members.most - required - added, 0)})"] if is_counted and members.most else []

    def after(added: int) -> str:
        """What follows a member, which adds this much to the count."""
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
