"""Working out from `--draft` which drafters the draft workers run, and with what weights."""

from dataclasses import dataclass

from outrider.config import EngineConfig
from outrider.errors import StartupError
from outrider.models.heads import Head, HeadConfig
from outrider.models.heads.checkpoint import open_head
from outrider.models.loading.checkpoint import Checkpoint
from outrider.models.loading.hub import Source
from outrider.workers.drafters import registry
from outrider.workers.drafters.external import ExternalDrafter
from outrider.workers.drafters.interface import Drafter
from outrider.workers.drafters.medusa import MedusaDrafter
from outrider.workers.drafters.model import ModelDrafter
from outrider.workers.drafters.ngram import NgramDrafter

DraftWeights = Checkpoint | Head[HeadConfig] | None


@dataclass(frozen=True)
class DraftMethod:
    drafters: tuple[type[Drafter], ...]  # in the order in which they add to a tree
    weights: DraftWeights  # of the last drafter

    @classmethod
    def open(cls, config: EngineConfig, target: Checkpoint) -> "DraftMethod":
        drafters: list[type[Drafter]] = [ExternalDrafter]
        weights = None
        if config.draft_ngram:
            drafters.append(NgramDrafter)
        if config.draft:
            named, weights = _open(config.draft, config, target)
            if named not in drafters:
                drafters.append(named)
        if config.choices and MedusaDrafter not in drafters:
            raise StartupError("--medusa-choices needs Medusa heads as --draft")
        return cls(tuple(drafters), weights)


def _open(name: str, config: EngineConfig, target: Checkpoint) -> tuple[type[Drafter], DraftWeights]:
    if name in registry.WEIGHTLESS:
        return registry.WEIGHTLESS[name], None
    source = Source.find(name, trusted=config.trust_remote_code)
    described = source.read_json("config.json")
    for drafter in registry.HEADS:
        if drafter.layout.recognises(described, source):
            head = open_head(drafter.layout, source, described, target)
            drafter.check_flags(head, config)
            return drafter, head
    model = Checkpoint.at(source)
    model.check_drafts_for(target)
    return ModelDrafter, model
