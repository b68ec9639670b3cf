"""The values of `format` that are enforced, each as a pattern. Any other format is only an annotation."""

LONGEST_HOSTNAME = 253

_HEX = "[0-9A-Fa-f]"

_LEAP_YEAR = r"(?:\d\d(?:0[48]|[2468][048]|[13579][26])|(?:0[48]|[2468][048]|[13579][26])00)"
_YEAR = r"(?:[1-9]\d\d\d|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_MONTH_AND_DAY = r"(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
_DATE = f"(?:{_YEAR}-{_MONTH_AND_DAY}|{_LEAP_YEAR}-02-29)"
_HOUR_AND_MINUTE = r"(?:[01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_HOUR_AND_MINUTE}:[0-5]\d(?:\.\d+)?(?:[Zz]|[+-]{_HOUR_AND_MINUTE})"

# Durations follow ISO 8601 and common libraries: seconds may have a fraction, and zero units may be left out.
_SECONDS = r"\d+(?:\.\d+)?S"
_HOURS = rf"T(?:\d+H(?:\d+M)?(?:{_SECONDS})?|\d+M(?:{_SECONDS})?|{_SECONDS})"
_DURATION = rf"P(?:(?:\d+Y(?:\d+M)?(?:\d+D)?|\d+M(?:\d+D)?|\d+D)(?:{_HOURS})?|{_HOURS}|\d+W)"

_OCTET = r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_OCTET}(?:\.{_OCTET}){{3}}"
_LABEL = "[A-Za-z0-9](?:[A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_HOSTNAME = rf"{_LABEL}(?:\.{_LABEL})*"
_WORD = "[A-Za-z0-9!#$%&'*+/=?^_`{|}~-]+"


def _ipv6() -> str:
    """An address has eight groups. `::` stands for at least one of them, and an IPv4 address for the last two."""
    group = f"{_HEX}{{1,4}}"
    forms = [f"(?:{group}:){{7}}{group}", f"(?:{group}:){{6}}{_IPV4}"]
    for before in range(8):
        head = f"(?:{group}:){{{before}}}:" if before else "::"
        forms.append(head)
        if before <= 6:
            forms.append(f"{head}(?:{group}:){{0,{6 - before}}}{group}")
        if before <= 5:
            forms.append(f"{head}(?:{group}:){{0,{5 - before}}}{_IPV4}")
    return f"(?:{'|'.join(forms)})"


def _uri(more_letters: str = "", relative: bool = False) -> str:
    """Follows RFC 3986, or RFC 3987 when `more_letters` is given."""

    def character(others: str) -> str:
        return f"(?:[A-Za-z0-9._~!$&'()*+,;={others}{more_letters}-]|%{_HEX}{_HEX})"

    path = character(":@/") + "*"
    authority = rf"//(?:{character(':')}*@)?(?:\[{_ipv6()}\]|{character('')}*)(?::\d*)?(?:/{path})?"
    forms = f"[A-Za-z][A-Za-z0-9+.-]*:(?:{authority}|/?(?:{character(':@')}{path})?)"
    if relative:
        forms += f"|{authority}|/(?:{character(':@')}{path})?|(?:{character('@')}+(?:/{path})?)?"
    return rf"(?:{forms})(?:\?{character(':@/?')}*)?(?:#{character(':@/?')}*)?"


_IRI_LETTERS = r"\u00a0-\ud7ff\uf900-\ufdcf\ufdf0-\uffef\u{10000}-\u{1fffd}\u{20000}-\u{2fffd}"

FORMATS = {
    name: f"^{pattern}$"
    for name, pattern in {
        "date": _DATE,
        "time": _TIME,
        "date-time": f"{_DATE}[Tt]{_TIME}",
        "duration": _DURATION,
        "email": rf"{_WORD}(?:\.{_WORD})*@{_HOSTNAME}",
        "hostname": _HOSTNAME,
        "ipv4": _IPV4,
        "ipv6": _ipv6(),
        "uuid": f"{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
        "uri": _uri(),
        "uri-reference": _uri(relative=True),
        "iri": _uri(_IRI_LETTERS),
        "iri-reference": _uri(_IRI_LETTERS, relative=True),
        "json-pointer": "(?:/(?:[^~]|~[01])*)?",
    }.items()
}
