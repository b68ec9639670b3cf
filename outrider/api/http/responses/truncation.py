"""`truncation: "auto"`, which drops the oldest turns of a conversation that does not fit the context."""

import bisect

from outrider.api.http.openai.bodies import TranslatedChat
from outrider.api.served_model import ServedModel
from outrider.errors import InvalidRequestError

_OUTPUT_SHARE = 8  # without a limit on the output, this fraction (1/8) of the context is reserved for it


def truncated(chat: TranslatedChat, model: ServedModel) -> TranslatedChat:
    """Keeps system messages and the last user message, and never separates a result from its call.

    If even that does not fit, the shortest conversation is returned, for the engine to accept or refuse.
    """
    roles = [message.role for message in chat.messages]
    last_user = max((index for index, role in enumerate(roles) if role == "user"), default=-1)
    starts = [0, *(i for i, role in enumerate(roles) if role == "user" or (role == "assistant" and i > last_user))]
    output = model.max_model_len // _OUTPUT_SHARE if chat.max_tokens is None else chat.max_tokens

    def starting_at(start: int) -> TranslatedChat:
        kept = [i for i, role in enumerate(roles) if i >= start or i == last_user or role in ("system", "developer")]
        return chat.model_copy(update={"messages": [chat.messages[index] for index in kept]})

    def fits(start: int) -> bool:
        try:
            return len(model.tokenize(starting_at(start))) + output <= model.max_model_len
        except InvalidRequestError as error:
            if error.code != "context_length_exceeded":
                raise
            return False

    if fits(0):
        return chat
    return starting_at(starts[bisect.bisect_left(starts, True, hi=len(starts) - 1, key=fits)])
