"""The draft methods. A new one is a file in this folder, and a line in `WEIGHTLESS` or `HEADS`."""

from outrider.workers.drafters.eagle import EagleDrafter
from outrider.workers.drafters.head import HeadDrafter
from outrider.workers.drafters.interface import Drafter
from outrider.workers.drafters.lookahead import LookaheadDrafter
from outrider.workers.drafters.medusa import MedusaDrafter
from outrider.workers.drafters.ngram import NgramDrafter
from outrider.workers.drafters.redrafter import RedrafterDrafter

WEIGHTLESS: dict[str, type[Drafter]] = {
    "ngram": NgramDrafter,
    "lookahead": LookaheadDrafter,
}
"""By the name that `--draft` gives. Any other value of that flag names a checkpoint."""

HEADS: list[type[HeadDrafter]] = [
    MedusaDrafter,
    RedrafterDrafter,
    EagleDrafter,  # last, because it also recognises checkpoints that carry no mark of their kind
]
"""The first whose `layout` recognises a checkpoint drafts with it. A checkpoint that none does is a draft model."""
