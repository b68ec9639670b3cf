"""What a stored head does. `python -m tests.released.drafts FOLDER` prints it, to be kept at a release."""

import asyncio
import json
import sys
from pathlib import Path

from tests.support.local import local_engine, spy_on_logits

METHODS = ("eagle3", "medusa", "redrafter")
PROMPT = [{"role": "user", "content": "the rider rides ahead of the herd"}]


async def drafts(release, method):
    """The head's best tokens and logits at each step of its first draft, and how it fares over a whole answer."""
    async with local_engine(str(release / "target"), str(release / method)) as local:
        seen = spy_on_logits(local)
        result = await local.complete(PROMPT, max_tokens=40, ignore_eos=True, speculation={"draft_len": 3})
    best = [logits.topk(3) for _, _, logits in seen[:3]]
    return {
        "tokens": [token for step in best for token in step.indices.tolist()],
        "logits": [round(logit, 3) for step in best for logit in step.values.tolist()],
        "accepted": result.speculation.accepted,
    }


if __name__ == "__main__":
    print(json.dumps({method: asyncio.run(drafts(Path(sys.argv[1]), method)) for method in METHODS}))
