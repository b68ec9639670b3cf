"""Getting a worker's checkpoints onto its own host."""

from dataclasses import replace

from outrider.models.heads import Head
from outrider.workers.assembly import LanguageModel, WorkerConfig


def with_local_files(config: WorkerConfig) -> WorkerConfig:
    """What came from the hub is downloaded at the commit that the coordinator has."""
    match config.source, [origin.here() for origin in config.origins]:
        case LanguageModel() as model, [origin]:
            origin.fetch_weights()
            adapter = model.adapter.here() if model.adapter else None
            return replace(config, source=replace(model, folder=origin.folder, adapter=adapter))
        case Head() as head, [origin, target]:
            target.fetch_weights()  # a head borrows its embedding
            adapter = head.target.adapter.here() if head.target.adapter else None
            fitted = replace(head.target, folder=target.folder, adapter=adapter)
            return replace(config, source=replace(head, file=origin.fetch(head.file.name), target=fitted))
    return config
