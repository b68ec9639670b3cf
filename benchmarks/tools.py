"""What the grammar of many tools costs a running server: the same prompt, token for token, with it and without."""

import argparse
import itertools
import statistics
from functools import partial
from typing import Any

from outrider import Client, Completion

_VERBS = ("get", "list", "create", "update", "delete", "search", "export", "share", "archive", "restore", "copy")
_NOUNS = (
    *("file", "issue", "event", "contact", "invoice", "order", "note", "task", "report", "message", "project", "user"),
    *(
        "ticket",
        "branch",
        "image",
        "review",
        "payment",
        "channel",
        "table",
        "label",
        "comment",
        "tag",
        "team",
        "job",
    ),
)
_QUESTIONS = (
    "Explain in a paragraph why the sky is blue.",
    "Create a file named notes.txt, and give as its text three sentences about spring.",
    "Write a short letter that thanks a neighbour for watering the plants.",
    "Create an issue named Login fails, whose text describes in detail how to reproduce it.",
)


def many_tools(count: int) -> list[dict[str, Any]]:
    """Of two strings and an integer each. No two have the same schema."""
    return [
        {
            "type": "function",
            "function": {
                "name": f"{verb}_{noun}",
                "parameters": {
                    "type": "object",
                    "properties": {
                        f"{noun}_name": {"type": "string"},
                        "text": {"type": "string"},
                        f"{verb}_limit": {"type": "integer"},
                    },
                    "required": [f"{noun}_name"],
                },
            },
        }
        for noun, verb in itertools.islice(itertools.product(_NOUNS, _VERBS), count)
    ]


def speed(completion: Completion) -> float:
    return (len(completion.token_ids) - 1) / completion.timings.decode


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("address", help="of the server's gRPC port, as HOST:PORT")
    parser.add_argument("--tools", type=int, default=50)
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument("--repeats", type=int, default=4)
    args = parser.parse_args()
    common: dict[str, Any] = {"temperature": 0, "max_tokens": args.max_tokens}
    ratios = []
    with Client(args.address) as client:
        for question in _QUESTIONS:
            chat: dict[str, Any] = {
                "messages": [{"role": "user", "content": question}],
                "tools": many_tools(args.tools),
                "chat_template_kwargs": {"enable_thinking": False},
            }
            guided = partial(client.generate, **chat, **common)
            free = partial(client.generate, client.tokenize(**chat), **common)
            alone = guided(speculation={"max_draft_len": 0})  # this also fills the prefix cache
            pairs = [(guided(), free()) if turn % 2 else (free(), guided())[::-1] for turn in range(args.repeats)]
            if any(completion.token_ids != alone.token_ids for completion, _ in pairs):
                raise SystemExit("the tokens differ from those without speculation")
            own = [speed(with_grammar) / speed(without) for with_grammar, without in pairs]
            same = "the same tokens" if pairs[0][1].token_ids == alone.token_ids else "other tokens"
            kind = "a call" if alone.tool_calls else "text"
            print(f"{statistics.median(own):.2f} times the speed for {kind}; without the grammar, {same}", flush=True)
            ratios += own
    print(f"{statistics.median(ratios):.2f} at the median, and always the same tokens as without speculation")


if __name__ == "__main__":
    main()
