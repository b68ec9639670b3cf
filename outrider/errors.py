"""The errors that users see. Each message is one line that names the cause."""

from collections.abc import Iterable, Mapping

INTERNAL_ERROR = "the server failed, through no fault of the request; its log has the cause"

_SHORT_NAME = 4  # letters
_LONGEST_ENDING = 2  # letters by which two forms of one word may differ, as in draft and drafter


class OutriderError(Exception):
    pass


class StartupError(OutriderError):
    """The server cannot start as configured."""


class RequestError(OutriderError):
    """A request failed. No other request is affected."""

    code: str | None = None  # for programs and logs; it never quotes the request


class InvalidRequestError(RequestError):
    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code


class UnknownModelError(RequestError):
    code = "model_not_found"


class AuthenticationError(RequestError):
    """The API key is missing or wrong."""

    code = "invalid_api_key"


class OverloadedError(RequestError):
    """The queue is full. The request can be retried."""

    code = "rate_limit_exceeded"


class UnavailableError(RequestError):
    """The server is loading, stopping or unreachable. The request can be retried."""

    code = "service_unavailable"


def nearest(name: str, known: Iterable[str]) -> str | None:
    """Returns the known name that `name` is a misspelling of, if any. Sharing only a word does not count."""
    given = _normalized(name[:100])
    if not given:
        return None
    max_typos = 1 if len(given) < 10 else 2
    near = []
    for candidate in known:
        letters = _normalized(candidate)
        if abs(len(letters) - len(given)) > _LONGEST_ENDING:
            continue
        distance = _edit_distance(given, letters)
        shorter, longer = sorted([given, letters], key=len)
        # In a short name, one changed letter makes another word: min_p is not a misspelling of min_k.
        is_typo = distance <= max_typos and (len(longer) > _SHORT_NAME or _is_shuffled_or_padded(shorter, longer))
        if _is_opposite(given, letters):
            continue
        if is_typo or (len(shorter) > _SHORT_NAME and longer.startswith(shorter)):
            near.append((distance, candidate))
    if not near:
        return None
    distance, best = min(near)
    return best if sum(other == distance for other, _ in near) == 1 else None


def hint(name: str, known: Iterable[str], within: str = "", equivalents: Mapping[str, str] | None = None) -> str:
    """Returns the end of a message about an unknown name, saying what to write instead. It is empty if we cannot tell.

    `equivalents` maps other programs' names to ours, or to a phrase that can follow "use".
    """
    if equivalents and name in equivalents:
        return f"; use {equivalents[name]}"
    near = nearest(name, known)
    return f"; the nearest is {within}{near}" if near else ""


def unknown_key(name: str, known: Iterable[str], within: str = "", equivalents: Mapping[str, str] | None = None) -> str:
    return f"{within}{name} is not a known key{hint(name, known, within, equivalents)}"


def _normalized(name: str) -> str:
    """Makes maxTokens, max-tokens and max_tokens equal."""
    return "".join(character for character in name.lower() if character not in "_- ")


def _is_opposite(first: str, second: str) -> bool:
    return first != second and first.replace("min", "max") == second.replace("min", "max")


def _is_shuffled_or_padded(shorter: str, longer: str) -> bool:
    return sorted(shorter) == sorted(longer) or 3 <= len(shorter) < len(longer)


def _edit_distance(first: str, second: str) -> int:
    """Returns the fewest letters to add, drop, change or swap with a neighbour."""
    rows = [list(range(len(second) + 1))]
    for i, letter in enumerate(first, 1):
        row = [i]
        for j, other in enumerate(second, 1):
            substitution = 0 if letter == other else 1
            cost = min(row[j - 1] + 1, rows[-1][j] + 1, rows[-1][j - 1] + substitution)
            if i > 1 and j > 1 and letter == second[j - 2] and other == first[i - 2]:
                cost = min(cost, rows[-2][j - 2] + 1)
            row.append(cost)
        rows.append(row)
    return rows[-1][-1]


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
